"""Reads slots and counts from SGLang's three kinds of pool."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvconform.adapters.sglang.release import evictable_window_slots, has_tree, held
from kvconform.protocol import Layer, Pool, Usage


class FullPool:
    def __init__(self, cache: Any) -> None:
        self.cache = cache
        self.allocator = cache.token_to_kv_pool_allocator

    def describe(self) -> Pool:
        page = self.cache.page_size
        return Pool(self._sizes()[0] // page, page, reserved=1)

    def usage(self) -> Usage:
        total, cached, free = (size // self.describe().slots_per_page for size in self._sizes())
        return Usage(total - cached - free, cached, free)

    def slots(self, request: Any, start: int, stop: int) -> NDArray[np.int64]:
        table, kv = self.cache.req_to_token_pool.req_to_token, held(request)
        return self.own_slots(table[kv.req_pool_idx, start : min(stop, kv.kv_allocated_len)])

    def own_slots(self, locations: Any) -> NDArray[np.int64]:
        """Translate slots of the full pool, which SGLang's table holds, into this pool's."""
        return np.asarray(locations.numpy(), np.int64)

    def first_cached_slots(self) -> list[int]:
        """The first slot of each page that is in the tree."""
        return list(self._cached_slots()[:: self.cache.page_size].tolist())

    def _cached_slots(self) -> Any:
        return self.cache.all_values_flatten()

    def _sizes(self) -> tuple[int, int, int]:
        """Return how many slots the pool has in all, how many are evictable, and how many free."""
        allocator = getattr(self.allocator, "full_attn_allocator", self.allocator)
        return allocator.size, self.cache.full_evictable_size(), allocator.available_size()


class WindowPool(FullPool):
    def _cached_slots(self) -> Any:
        """A slot whose window page has been freed maps to 0."""
        slots = self.allocator.translate_loc_from_full_to_swa(super()._cached_slots())
        return slots[slots > 0]

    def own_slots(self, locations: Any) -> NDArray[np.int64]:
        return super().own_slots(self.allocator.translate_loc_from_full_to_swa(locations))

    def _sizes(self) -> tuple[int, int, int]:
        allocator = self.allocator.swa_attn_allocator
        return allocator.size, evictable_window_slots(self.cache), allocator.available_size()


class StatePool(FullPool):
    def describe(self) -> Pool:
        return Pool(self._sizes()[0], 1, reserved=1)

    def first_cached_slots(self) -> list[int]:
        return list(self.cache.all_mamba_values_flatten().tolist())

    def slots(self, request: Any, start: int, stop: int) -> NDArray[np.int64]:
        state = self.cache.req_to_token_pool.get_mamba_indices(held(request).req_pool_idx)
        return np.full(stop - start, int(state), np.int64)

    def _sizes(self) -> tuple[int, int, int]:
        allocator = self.cache.req_to_token_pool.mamba_allocator
        cached = self.cache.mamba_evictable_size() if has_tree(self.cache) else 0
        return allocator.size, cached, allocator.available_size()


def pool_of(cache: Any, layer: Layer) -> FullPool:
    if layer.kind == "recurrent":
        return StatePool(cache)
    return WindowPool(cache) if layer.kind == "window" and cache.supports_swa() else FullPool(cache)
