"""A pool that keeps a cached page on disk as well as in a faster tier.

When such a page is evicted to disk, nothing has to be written. The copy lies in a *spare* page,
which is in no table and no tree. It waits in the disk's eviction queue like an idle page, so the
disk can always have its room back.
"""

from collections.abc import Sequence

import numpy as np

from kvref.config import KvCacheConfig
from kvref.pages import NO_PAGE, Copy, PagePool, Pages, Tier, present

_FIRST_RANK, _LAST_RANK = 0, 255
"""The ranks that are evicted before, and after, every idle page."""


class PoolWithDiskCopies(PagePool):
    """A pool whose last tier is the disk. Only a cached page in another tier can have a copy."""

    def __init__(
        self, group: int, tier_sizes: Sequence[int], copies: list[Copy], config: KvCacheConfig
    ) -> None:
        super().__init__(group, tier_sizes, copies, config.least_offloaded_priority)
        self._disk = self.tiers[-1]
        self._writes_through = config.disk_write_through
        self._keeps_restored = config.disk_keep_copy_after_restore
        self._most_protected = int(config.disk_protected_copy_fraction * tier_sizes[-1])
        """This many copies outlast the pages that are only on disk. Any others go first."""
        self._spares = np.full(self.total, NO_PAGE)
        """For each page that has a copy, the spare page that holds it."""
        self._originals = np.full(self.total, NO_PAGE)
        """For each spare page, the page of which it holds a copy."""
        self._copy_count = 0

    def withdraw(self, pages: Pages) -> None:
        """Drop the pages' copies too, since a page that has left the tree may be written to."""
        self._drop_copies(pages)
        super().withdraw(pages)

    def move(self, pages: Pages, tier: Tier) -> None:
        vacated = self._trade_places(pages, tier)
        if self._keeps_restored:
            was_on_disk = self.physical[vacated] >= self._disk.physical.start
            is_kept = was_on_disk & self.cached[pages]
            self._keep_copies(pages[is_kept], vacated[is_kept])
            vacated = vacated[~is_kept]
        self._shelve(vacated)

    def _trade_places(self, pages: Pages, tier: Tier) -> Pages:
        if tier is self._disk:
            # These are a request's pages. It may have added tokens since their copies were made.
            self._drop_copies(pages)
        return super()._trade_places(pages, tier)

    def _evict(self, tier: Tier, victims: Pages, shortfall: int) -> None:
        originals = present(self._originals[victims])
        has_copy = self._spares[victims] != NO_PAGE
        is_worth_keeping = self.priorities[victims] >= self._least_offloaded
        written = victims[has_copy & is_worth_keeping]
        if len(originals):
            self._drop_copies(originals)
        elif len(written) and tier.room_below() is self._disk:
            self._fall_back_on_copies(written, tier)
        else:
            super()._evict(tier, victims, shortfall)

    def _offload(self, victims: Pages, tier: Tier, below: Tier) -> None:
        super()._offload(victims, tier, below)
        if self._writes_through and below is not self._disk:
            self._write_through(victims[self._spares[victims] == NO_PAGE])

    def _write_through(self, pages: Pages) -> None:
        """Copy pages to disk, as far as it has free pages and the copies would be protected."""
        room = min(len(self._disk.free), max(0, self._most_protected - self._copy_count))
        pages = pages[:room]
        if len(pages):
            spares = self._take(self._disk, len(pages))
            self._copies.append(Copy(self._group, self.physical[pages], self.physical[spares]))
            self._keep_copies(pages, spares)

    def _keep_copies(self, pages: Pages, spares: Pages) -> None:
        """Note that these spare pages, which are in no free list, have the contents of `pages`."""
        if len(pages):
            numbers = self._copy_count + np.arange(len(pages))
            ranks = np.where(numbers < self._most_protected, _LAST_RANK, _FIRST_RANK)
            self._disk.idle.push(spares, ranks=ranks.astype(np.uint8))
            self._spares[pages] = spares
            self._originals[spares] = pages
            self._copy_count += len(pages)

    def _fall_back_on_copies(self, pages: Pages, tier: Tier) -> None:
        """Evict idle pages to disk by giving them the physical blocks of their copies."""
        spares = self._take_spares(pages)
        tier.idle.remove(pages)
        self._swap(pages, spares)
        self._shelve(spares)
        self._shelve(pages)

    def _drop_copies(self, pages: Pages) -> None:
        self._shelve(self._take_spares(pages))

    def _take_spares(self, pages: Pages) -> Pages:
        """Forget any copies of these pages. Return their spare pages, which are then in no list."""
        spares = present(self._spares[pages])
        self._disk.idle.remove(spares)
        self._spares[pages] = NO_PAGE
        self._originals[spares] = NO_PAGE
        self._copy_count -= len(spares)
        return spares
