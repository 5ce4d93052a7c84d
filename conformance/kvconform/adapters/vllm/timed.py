"""The calls that vLLM's scheduler makes on `KVCacheManager`, with its fastest hash."""

from collections.abc import Mapping
from typing import Any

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

    def release(self, request: str) -> object:
        finished = self._requests.pop(request)
        self._manager.free(finished)
        return finished

    def probe(self, tokens: list[int]) -> int:
        request = Request("probe", tokens, SAMPLING, None, block_hasher=self._hasher)
        return int(self._manager.get_computed_blocks(request)[1])
