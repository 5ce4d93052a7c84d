"""For `kvconform bench`: the calls that SGLang's scheduler makes on its cache and allocator."""

from collections.abc import Callable, Mapping
from time import thread_time_ns
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.mem_cache.allocation import alloc_for_decode_default
from sglang.srt.mem_cache.allocator import paged
from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams
from sglang.srt.mem_cache.common import checkpoint_kv_cache, evict_from_tree_cache, release_kv_cache
from sglang.srt.mem_cache.radix_cache import RadixKey

from kvconform.adapters.sglang.build import build_cache
from kvconform.adapters.sglang.release import request_types
from kvconform.adapters.sglang.requests import SAMPLING, token_array
from kvconform.protocol import Setup


class _StandIn:
    """Adds up the time of a function that SGLang runs on a CPU in place of a Triton kernel."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self.nanoseconds = 0

    def __call__(self, *arguments: object) -> None:
        # On a long prompt it runs for milliseconds, in which a busy machine preempts it.
        start = thread_time_ns()
        self._function(*arguments)
        self.nanoseconds += thread_time_ns() - start


_EXTEND = _StandIn(paged.alloc_extend_naive)
_DECODE = _StandIn(paged.alloc_decode_naive)
paged.alloc_extend_naive = _EXTEND
paged.alloc_decode_naive = _DECODE


class TimedCache:
    device_bytes_per_token = torch.int64.itemsize
    """The tree's slot indices."""

    def __init__(self, setup: Setup, core: str) -> None:
        self._cache = cache = build_cache(setup, core, takes_media=False)
        self._rows, self._allocator = cache.req_to_token_pool, cache.token_to_kv_pool_allocator
        self._requests: dict[str, Any] = {}
        self._batch: Any = None
        """The batch of live requests. The scheduler also keeps it between decode steps."""

    @property
    def stand_in_nanoseconds(self) -> int:
        return _EXTEND.nanoseconds + _DECODE.nanoseconds

    def prefill(self, request: str, tokens: list[int]) -> int:
        cache, length = self._cache, len(tokens)
        new = self._requests[request] = Req(request, "", token_array(tokens), SAMPLING)
        new.init_next_round_input(cache)
        new.lock = cache.lock(new.last_node)
        reused = cache.prefix_device_indices(new)
        hit = len(reused)
        evict_from_tree_cache(cache, length - hit + cache.page_size)
        fresh = self._allocate(reused, length)
        (row,) = self._rows.alloc([new])
        self._rows.write((row, slice(0, hit)), reused)
        self._rows.write((row, slice(hit, length)), fresh)
        new.extend_end = new.kv.kv_allocated_len = new.kv.kv_committed_len = length
        checkpoint_kv_cache(new, cache)
        self._batch = None
        return hit

    def decode(self, sampled: Mapping[str, int]) -> None:
        batch = self._batch = self._batch or self._new_batch()
        for request, token in zip(batch.reqs, sampled.values(), strict=True):
            request.output_ids.append(token)
        alloc_for_decode_default(batch, 1)
        batch.seq_lens += 1

    # SGLang's allocator and table deal in slots already, so there is nothing more to time.
    prefill_with_slots, decode_with_slots = prefill, decode

    def release(self, request: str) -> object:
        finished = self._requests.pop(request)
        finished.finished_reason = request_types.FINISH_LENGTH(len(finished.output_ids))
        release_kv_cache(finished, self._cache, checkpoint=True)
        self._batch = None
        return finished

    def probe(self, tokens: list[int]) -> int:
        found = self._cache.match_prefix(MatchPrefixParams(RadixKey(token_array(tokens))))
        return int(found.device_prefix_len)

    def _allocate(self, reused: Any, length: int) -> Any:
        hit = len(reused)
        if self._cache.page_size == 1:
            return self._allocator.alloc(length - hit)
        start, stop = torch.tensor([hit]), torch.tensor([length])
        last_slot = reused[-1:] if hit else torch.tensor([-1])
        return self._allocator.alloc_extend(start, start, stop, stop, last_slot, length - hit)

    def _new_batch(self) -> Any:
        requests = list(self._requests.values())
        rows = torch.tensor([request.kv.req_pool_idx for request in requests])
        lengths = torch.tensor([request.kv.kv_committed_len for request in requests])
        return SimpleNamespace(
            reqs=requests,
            tree_cache=self._cache,
            req_to_token_pool=self._rows,
            req_pool_indices=rows,
            req_pool_indices_cpu=rows,
            seq_lens=lengths,
            seq_lens_cpu=lengths,
            model_config=SimpleNamespace(is_encoder_decoder=False),
            maybe_evict_swa=lambda: None,
        )
