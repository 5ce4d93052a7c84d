"""What both drivers share: SGLang's cache and pools, and what the suite reads of them."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvconform import protocol
from kvconform.adapters import layers_by_kind
from kvconform.adapters.sglang import release
from kvconform.adapters.sglang.build import build_cache
from kvconform.adapters.sglang.pools import StatePool, pool_of


class Driver:
    def __init__(self, setup: protocol.Setup, core: str) -> None:
        self.setup = setup
        self.cache = build_cache(setup, core)
        self.page: int = self.cache.page_size
        self._members = layers_by_kind(replace(layer, is_draft=False) for layer in setup.layers)
        # Layers have tensors of their own, so groups that share an allocator share no memory.
        self.pools = [pool_of(self.cache, layer) for layer in self._members]
        self.state_pools = [i for i, pool in enumerate(self.pools) if isinstance(pool, StatePool)]
        self.takes_snapshots = bool(self.state_pools) and not self.cache.disable
        self.requests: dict[str, Any] = {}
        self.copies: list[protocol.Copy] = []
        """The copies that the next reservation will list."""

    def layout(self) -> protocol.Layout:
        keeps_end = not self.state_pools or release.keeps_prompt_states()
        traits = protocol.Traits(
            reuses_generated=True,
            retention="prompt_end" if keeps_end else "unspecified",
            sheds_windows=False,
            eviction="by_use",
            clears_states=True,
            publishes_past_forks=not self.cache.supports_swa(),
            token_limit=release.request_types.MM_PAD_SHIFT_VALUE,
        )
        return protocol.Layout(
            self.page,
            [pool.describe() for pool in self.pools],
            [protocol.Group(layers, pool) for pool, layers in enumerate(self._members.values())],
            traits,
        )

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        return self.pools[group].slots(self.requests[request], start, stop)

    def usage(self) -> list[protocol.Usage]:
        return [pool.usage() for pool in self.pools]

    def cached_pages(self) -> list[protocol.CachedPage]:
        if not release.has_tree(self.cache):
            return []
        pages = [
            protocol.CachedPage(group, slot, pool.describe().slots_per_page, pool=group)
            for group, pool in enumerate(self.pools)
            for slot in pool.first_cached_slots()
        ]
        return [page.before(self.copies) for page in pages]

    def close(self) -> None:
        """Run the tree's own check of its locks, counts and eviction lists, which may raise."""
        if release.has_tree(self.cache):
            self.cache.sanity_check()
