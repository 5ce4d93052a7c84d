"""HiCache under the driver that makes the scheduler's calls itself, as 0.5.23 needs."""

from collections.abc import Collection, Mapping
from typing import Any

from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestOutcome, InitLoadBackParams

from kvconform import protocol
from kvconform.adapters.sglang.batches import BatchDriver
from kvconform.adapters.sglang.build import publish_server_args
from kvconform.adapters.sglang.hicache import HiCache


class _Prefetcher:
    """The scheduler's own code for starting a prefetch, with the little that it needs."""

    enable_hicache_storage = True
    _prefetch_kvcache = Scheduler._prefetch_kvcache
    _prefetch_after_device_hit_loss = Scheduler._prefetch_after_device_hit_loss
    _retry_storage_prefetch = Scheduler._retry_storage_prefetch

    def __init__(self, tree_cache: Any) -> None:
        self.tree_cache = tree_cache


class Host(HiCache, BatchDriver):
    def __init__(self, setup: protocol.Setup, core: str) -> None:
        super().__init__(setup, core)
        self._prefetcher = _Prefetcher(self.cache)
        self._is_prefetching = False

    def admit(self, request: protocol.Request) -> protocol.Admission:
        answer = super().admit(request)
        if self.setup.store:
            publish_server_args(self.setup)
            self._prefetcher._prefetch_kvcache(self.requests[request.id])
        return answer

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        self._is_prefetching = False
        if self.setup.store:
            publish_server_args(self.setup)
            self.cache.check_hicache_events()
        return super().reserve(wanted)

    def start_step(self) -> Collection[int]:
        self.cache.ready_to_load_host_cache()
        return ()

    def release(self, request: str, reason: protocol.Reason) -> None:
        if self.setup.store and request not in self._batches:
            handle = self.requests[request].cache_request_handle
            self.cache.finish(handle, CacheRequestOutcome.ABORT)
        super().release(request, reason)

    def is_transferring(self) -> bool:
        """Whether SGLang's scheduler would count as busy. A prefetch ends only when polled."""
        cache = self.cache
        moves = cache.ongoing_write_through, cache.ongoing_load_back, cache.ongoing_backup
        return self._is_prefetching or any(moves)

    def _look_up(self, request: Any) -> bool:
        """Look the request up as `get_new_batch_prefill` and `PrefillAdder.add_one_req` do."""
        if not self.setup.store:
            return super()._look_up(request)
        cache, handle = self.cache, request.cache_request_handle
        is_ready = cache.check_prefetch_progress(handle)
        if is_ready:
            cache.pop_prefetch_loaded_span(handle)
            request.init_next_round_input(cache)
            is_ready = not self._prefetcher._prefetch_after_device_hit_loss(request)
        if not is_ready:
            self._is_prefetching = True
            return False
        lock = cache.lock(request.last_node)
        fits = self._has_room_for(range(request.prefix_len, request.seqlen))
        if fits:
            if request.host_hit_length:
                wanted = InitLoadBackParams(
                    request.best_match_node, request.host_hit_length, req=request
                )
                loaded, request.last_node = cache.init_load_back(wanted)
                request.prefix_len += loaded
                request.kv.cache_protected_len = request.prefix_len
            request.lock = cache.lock(request.last_node)
        cache.unlock(lock)
        return fits
