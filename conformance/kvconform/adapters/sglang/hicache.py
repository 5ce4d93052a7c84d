"""SGLang's HiCache as the subject: its host pool and storage back end, under real KV tensors."""

import atexit
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestOutcome, InitLoadBackParams
from sglang.srt.mem_cache.pool_host import _kvcacheio, common, mha
from sglang.srt.mem_cache.utils import get_hash_str

from kvconform import protocol
from kvconform.adapters.connectors import ConnectorOptions
from kvconform.adapters.sglang.build import publish_server_args
from kvconform.adapters.sglang.driver import Driver

REPLACED = "In HiCache, these are replaced for the CPU: `transfer_kv_direct`, and pinning."


def _transfer_kv_direct(
    src_layers: Sequence[torch.Tensor],
    dst_layers: Sequence[torch.Tensor],
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    page_size: int,
) -> None:
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


_kvcacheio.missing_ops.pop("transfer_kv_direct", None)
mha.transfer_kv_direct = _transfer_kv_direct
common._cuda_host_register = lambda buffer, granularity: None
# The first use on a machine compiles it, which would outlast a case's wait for a transfer.
get_hash_str([0])


class _Prefetcher:
    """The scheduler's own code for starting a prefetch, with the little that it needs."""

    enable_hicache_storage = True
    _prefetch_kvcache = Scheduler._prefetch_kvcache
    _prefetch_after_device_hit_loss = Scheduler._prefetch_after_device_hit_loss
    _retry_storage_prefetch = Scheduler._retry_storage_prefetch

    def __init__(self, tree_cache: Any) -> None:
        self.tree_cache = tree_cache


class Host(Driver):
    def __init__(self, setup: protocol.Setup, core: str, options: ConnectorOptions) -> None:
        super().__init__(setup, core)
        self._options, self._prefetcher = options, _Prefetcher(self._cache)
        self._is_prefetching = False
        pool = self._allocator.get_kvcache()
        planes = zip(pool.k_buffer, pool.v_buffer, strict=True)
        self._words = [[rows.view(torch.int16).numpy() for rows in layer] for layer in planes]
        if setup.store:
            atexit.unregister(self._cache.shutdown)
            self._cache.cache_controller.storage_host_pool.pin_memory = False
            self._cache.load_back_threshold = 1  # It is 10 tokens, which few cases would reach.

    def layout(self) -> protocol.Layout:
        return self._options.describe(super().layout())

    def admit(self, request: protocol.Request) -> protocol.Admission:
        answer = super().admit(request)
        if self._setup.store:
            publish_server_args(self._setup)
            self._prefetcher._prefetch_kvcache(self._requests[request.id])
        return answer

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        self._is_prefetching = False
        if self._setup.store:
            publish_server_args(self._setup)
            self._cache.check_hicache_events()
        return super().reserve(wanted)

    def start_step(self) -> Collection[int]:
        self._cache.ready_to_load_host_cache()
        return ()

    def release(self, request: str, reason: protocol.Reason) -> None:
        if self._setup.store and request not in self._batches:
            handle = self._requests[request].cache_request_handle
            self._cache.finish(handle, CacheRequestOutcome.ABORT)
        super().release(request, reason)

    def is_transferring(self) -> bool:
        """What keeps SGLang's scheduler from counting as idle. A prefetch ends only when polled."""
        cache = self._cache
        moves = cache.ongoing_write_through, cache.ongoing_load_back, cache.ongoing_backup
        return self._is_prefetching or any(moves)

    def store_entries(self) -> Path | protocol.Entries:
        return self._options.place_of_entries(self._setup)

    def write(
        self, layer: int, plane: int, slots: NDArray[np.int64], bits: NDArray[np.uint64]
    ) -> None:
        self._words[layer][plane][slots] = bits.view(np.int16).reshape(len(slots), -1, 1)

    def read(self, layer: int, plane: int, slots: NDArray[np.int64]) -> NDArray[np.uint64]:
        return np.ascontiguousarray(self._words[layer][plane][slots, :, -1]).view(np.uint64)[:, 0]

    def close(self) -> None:
        super().close()
        self._cache.shutdown()

    def _look_up(self, request: Any) -> bool:
        """As `get_new_batch_prefill` and `PrefillAdder.add_one_req`."""
        if not self._setup.store:
            return super()._look_up(request)
        cache, handle = self._cache, request.cache_request_handle
        if is_ready := cache.check_prefetch_progress(handle):
            cache.pop_prefetch_loaded_span(handle)
            request.init_next_round_input(cache)
            is_ready = not self._prefetcher._prefetch_after_device_hit_loss(request)
        if not is_ready:
            self._is_prefetching = True
            return False
        lock = cache.lock(request.last_node)
        if fits := self._has_room_for(range(request.prefix_len, request.seqlen)):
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
