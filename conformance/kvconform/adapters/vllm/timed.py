"""For `kvconform bench`: the scheduler's calls on `KVCacheManager`, with vLLM's fastest hash."""

from collections.abc import Collection, Mapping
from time import thread_time_ns
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm.utils.hashing import xxhash
from vllm.v1.core.kv_cache_utils import get_request_block_hasher
from vllm.v1.request import Request, RequestStatus

from kvconform.adapters.vllm import release
from kvconform.adapters.vllm.driver import SAMPLING
from kvconform.adapters.vllm.manager import ManagerDriver
from kvconform.protocol import Setup


class TimedCache:
    def __init__(self, setup: Setup) -> None:
        self._manager = ManagerDriver(setup).manager
        self._hasher = get_request_block_hasher(setup.tokens_per_block, xxhash)
        self._requests: dict[str, Any] = {}
        self._block = size = setup.tokens_per_block
        rows, blocks = setup.llm_args["max_batch_size"], -(-setup.llm_args["max_seq_len"] // size)
        self._table = np.zeros((rows, blocks), np.int32)
        """The runner's table and its slot mapping need Triton. NumPy stands in for both."""
        self._rows: dict[str, int] = {}
        self._vacant_rows = list(range(rows))
        self._batch: NDArray[np.int64] | None = None
        """The row and the next position of each live request, until one comes or goes."""
        self.stand_in_nanoseconds = 0
        """The time spent on slot mappings, which a server leaves to a kernel."""

    def prefill(self, request: str, tokens: list[int]) -> int:
        new = Request(request, tokens, SAMPLING, None, block_hasher=self._hasher)
        self._requests[request] = new
        self._manager.new_step_starts()
        blocks, hit = release.look_up(self._manager, new)
        self._manager.allocate_slots(new, len(tokens) - hit, hit, blocks)
        new.status, new.num_computed_tokens = RequestStatus.RUNNING, len(tokens)
        return hit

    def decode(self, sampled: Mapping[str, int]) -> None:
        manager, requests = self._manager, self._requests
        manager.new_step_starts()
        for name, token in sampled.items():
            request = requests[name]
            request.append_output_token_ids(token)
            manager.allocate_slots(request, 1)
            request.num_computed_tokens += 1

    def prefill_with_slots(self, request: str, tokens: list[int]) -> int:
        hit, size = self.prefill(request, tokens), self._block
        row = self._rows[request] = self._vacant_rows.pop()
        self._batch = None
        (ids,) = self._manager.get_block_ids(request)
        self._table[row, : len(ids)] = ids
        start = thread_time_ns()
        blocks = self._table[row, hit // size : len(ids)]
        self._slots = (blocks[:, None] * np.int64(size) + np.arange(size)).ravel()
        self.stand_in_nanoseconds += thread_time_ns() - start
        return hit

    def decode_with_slots(self, sampled: Mapping[str, int]) -> None:
        manager, requests, table = self._manager, self._requests, self._table
        manager.new_step_starts()
        for name, token in sampled.items():
            request = requests[name]
            request.append_output_token_ids(token)
            if new := manager.allocate_slots(request, 1).get_block_ids(allow_none=True):
                table[self._rows[name], request.num_computed_tokens // self._block] = new[0][0]
            request.num_computed_tokens += 1
        start = thread_time_ns()
        self._map_slots(sampled)
        self.stand_in_nanoseconds += thread_time_ns() - start

    def _map_slots(self, names: Collection[str]) -> None:
        if self._batch is None:
            rows = [self._rows[name] for name in names]
            positions = [self._requests[name].num_computed_tokens - 1 for name in names]
            self._batch = np.array([rows, positions])
        blocks, offsets = np.divmod(self._batch[1], self._block)
        self._slots = self._table[self._batch[0], blocks] * self._block + offsets
        self._batch[1] += 1

    def release(self, request: str) -> object:
        finished = self._requests.pop(request)
        self._manager.free(finished)
        if request in self._rows:
            self._vacant_rows.append(self._rows.pop(request))
            self._batch = None
        return finished

    def probe(self, tokens: list[int]) -> int:
        request = Request("probe", tokens, SAMPLING, None, block_hasher=self._hasher)
        return int(self._manager.get_computed_blocks(request)[1])
