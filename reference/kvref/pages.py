"""The pool of one group's pages: who holds each page, and where it lies.

A page is *locked* while a request holds it, *idle* while only the prefix tree does, and *free*
otherwise. Its id never changes. Its *physical block* is its place in memory: the device's blocks
are numbered first, then each lower tier's. Block tables and the tree name pages by id. So a page
can move, by swapping physical blocks with another page, without a change to any table or node.
"""

from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvref.eviction import EvictionQueue
from kvref.eviction import Pages as Pages
from kvref.retention import DEFAULT_PRIORITY, Expiries

PhysicalBlocks = NDArray[np.int32]

NO_PAGE = -1
"""Marks a hole: a block for which a table has no page."""


def present(row: Pages) -> Pages:
    """Return the pages in a table row, without its holes."""
    pages: Pages = row[row != NO_PAGE]
    return pages


class Usage(NamedTuple):
    """The numbers of locked, idle and free pages in one tier of a pool."""

    in_use: int
    cached: int
    free: int


class Copy(NamedTuple):
    """Copy each physical block in `sources` to the one at the same index in `targets`.

    A physical block at or past the pool's `size` lies in a lower tier.
    """

    group: int
    sources: PhysicalBlocks
    targets: PhysicalBlocks


class CachedPage(NamedTuple):
    """A reusable page, as `KVCacheManager.cached_pages` lists it."""

    physical: int
    """The physical block in which the page's contents lie."""
    tokens: int
    """How many tokens the page is cached for. A partly filled block has fewer than a whole one."""


class Tier:
    """One level of memory (device, host or disk), with the unlocked pages that now lie in it."""

    def __init__(self, physical: range, pages: int) -> None:
        """`pages` is the size of the whole pool, since any of its pages may come to this tier."""
        self.physical = physical
        # At first each page lies in the physical block of the same number.
        descending = np.arange(physical.start, physical.stop)[::-1]
        self.free = array("q", descending.tobytes())
        """A stack of the free pages. The last is handed out first."""
        self.idle = EvictionQueue(pages)
        self.below: Tier | None = None

    @property
    def available(self) -> int:
        """How many pages the tier could hand out, if it evicted all its idle ones."""
        return len(self.free) + self.idle.length

    def room_below(self) -> "Tier | None":
        """Return the nearest lower tier that has a free or idle page, if there is one."""
        below = self.below
        while below and not below.available:
            below = below.below
        return below

    def usage(self) -> Usage:
        locked = len(self.physical) - self.available
        return Usage(in_use=locked, cached=self.idle.length, free=len(self.free))


class PagePool:
    """The pages of one group, in all tiers. Its arrays are indexed by page id."""

    def __init__(
        self, group: int, tier_sizes: Sequence[int], copies: list[Copy], least_offloaded: int
    ) -> None:
        """The pool moves no data. It appends to `copies`, for the storage to carry out in order.

        An evicted page moves to a lower tier only if its priority is at least `least_offloaded`.
        """
        self.size = tier_sizes[0]
        """The number of pages on the device."""
        self.total = sum(tier_sizes)
        """The number of pages in all tiers."""
        bounds = [0, *accumulate(tier_sizes)]
        self.tiers = [Tier(range(start, stop), self.total) for start, stop in pairwise(bounds)]
        for upper, lower in pairwise(self.tiers):
            upper.below = lower
        self.device = self.tiers[0]
        self.physical = np.append(np.arange(self.total, dtype=np.int32), np.int32(-1))
        """The physical block of each page. An extra last element maps `NO_PAGE` to -1."""
        self.locks = np.zeros(self.total, np.int32)
        """How many requests hold each page."""
        self.cached = np.zeros(self.total, np.bool_)
        """Whether each page is in the prefix tree."""
        self.priorities = np.zeros(self.total, np.uint8)
        """The highest priority of a request that has held each page. The lowest is evicted first.
        """
        self._expiries: Expiries | None = None
        """Made when the first priority with a duration is given."""
        self._now: float = 0
        self.retained = np.zeros(self.total, np.int32)
        """How many conversation records list each page.

        Among pages of equal priority, those that a record lists are evicted last.
        """
        self.generations = np.zeros(self.total, np.int32)
        """A number for each page that changes whenever the page leaves the prefix tree.

        Whoever notes it beside a page id can tell later whether the page still has its contents.
        """
        self._generation = 0
        self.on_evict: Callable[[Pages], None] = self.withdraw
        """Called with idle pages to evict. It must `withdraw` them, and may withdraw others too."""
        self._group = group
        self._copies = copies
        self._least_offloaded = least_offloaded

    @property
    def available(self) -> int:
        """How many device pages are free or idle."""
        return self.device.available

    def allocate(self, count: int) -> Pages:
        """Return locked, empty device pages. The caller has checked that they are `available`."""
        pages = self._take(self.device, count)
        self._hand_out(pages)
        return pages

    def duplicate(self, pages: Pages) -> Pages:
        """Allocate device pages, and queue a copy of these pages' contents into them."""
        fresh = self.allocate(len(pages))
        self._copies.append(Copy(self._group, self.physical[pages], self.physical[fresh]))
        return fresh

    def lock(self, pages: Pages) -> None:
        """Add a lock to each of these distinct pages, none of which may be free."""
        locks = self.locks[pages]
        for tier, idle in self._by_tier(pages[locks == 0]):
            tier.idle.remove(idle)
        self.locks[pages] = locks + 1

    def unlock(self, pages: Pages, priority: int = 0, seconds: float | None = None) -> None:
        """Take a lock off each of these pages, which are in the order of their tokens.

        Those that become idle queue for eviction in reverse, so that a prefix loses its end first.
        The pages have at least this `priority` from now on, for `seconds` or for good.
        """
        if priority or seconds:
            self._raise_priorities(pages, priority, seconds)
        locks = self.locks[pages] - 1
        self.locks[pages] = locks
        unheld = pages[locks == 0]
        if len(unheld):
            self._shelve(unheld[::-1])

    def withdraw(self, pages: Pages) -> None:
        """Free pages that have left the prefix tree. A locked one is freed once it is unlocked."""
        self.cached[pages] = False
        self._generation = (self._generation + 1) % 2**31
        self.generations[pages] = self._generation
        self.retained[pages] = 0
        for tier, idle in self._by_tier(pages[self.locks[pages] == 0]):
            tier.idle.remove(idle)
            tier.free.frombytes(idle.tobytes())

    def retain(self, pages: Pages) -> None:
        """Note that one more conversation record lists these pages, which delays their eviction."""
        # Locking and unlocking makes the idle pages queue again, at their new rank.
        self.lock(pages)
        self.retained[pages] += 1
        self.unlock(pages)

    def set_time(self, now: float) -> None:
        """Give the default priority to each cached page whose priority has run out."""
        self._now = now
        if self._expiries:
            due = self._expiries.take_due(now)
            due = due[self.cached[due]]
            # Locking and unlocking makes the idle pages queue again, at their new rank.
            self.lock(due)
            self.priorities[due] = DEFAULT_PRIORITY
            self.unlock(due)

    def merge(self, idle: Pages, duplicates: Pages) -> None:
        """Trade the only locks on `duplicates` for locks on the idle pages with the same contents.

        The idle pages take the duplicates' physical blocks, so the holder's slots do not change.
        """
        for tier, in_tier in self._by_tier(idle):
            tier.idle.remove(in_tier)
        self.locks[idle] = 1
        self.locks[duplicates] = 0
        self._swap(idle, duplicates)
        self._shelve(duplicates[::-1])

    def off_device(self, pages: Pages) -> Pages:
        """Return those of the pages that lie in a lower tier."""
        return pages.compress(self.physical[pages] >= self.size)

    def move(self, pages: Pages, tier: Tier) -> None:
        """Move pages that are in no eviction queue to a tier that has that many `available`."""
        vacated = self._trade_places(pages, tier)
        self._shelve(vacated)

    def leave_in(self, tier: Tier, pages: Pages) -> Pages:
        """Move pages that only the caller holds to a tier, and unlock them there.

        Returns new locked pages in the old physical blocks, which still have the same contents.
        """
        replacements = self._trade_places(pages, tier)
        self._hand_out(replacements)
        self.unlock(pages)
        return replacements

    def _hand_out(self, pages: Pages) -> None:
        """Lock free pages for their first holder, with nothing left of an earlier priority."""
        self.locks[pages] = 1
        self.priorities[pages] = 0
        if self._expiries:
            self._expiries.forget(pages)

    def _raise_priorities(self, pages: Pages, priority: int, seconds: float | None) -> None:
        held = self.priorities[pages]
        if seconds and not self._expiries:
            self._expiries = Expiries(self.total)
        if self._expiries:
            self._expiries.note(pages, held, priority, self._now + (seconds or inf))
        self.priorities[pages] = np.maximum(held, priority)

    def _trade_places(self, pages: Pages, tier: Tier) -> Pages:
        """Move pages to a tier, by swapping physical blocks with as many free pages there.

        Returns those other pages. They now lie where `pages` did, and are in no free list.
        """
        vacant = self._take(tier, len(pages))
        self._copies.append(Copy(self._group, self.physical[pages], self.physical[vacant]))
        self._swap(pages, vacant)
        return vacant

    def _take(self, tier: Tier, count: int) -> Pages:
        """Pop this many pages off the tier's free list, evicting first if it has too few."""
        self._make_room(tier, count)
        keep = len(tier.free) - count
        pages = np.frombuffer(tier.free[keep:], np.int64)[::-1]
        del tier.free[keep:]
        return pages

    def _make_room(self, tier: Tier, count: int) -> None:
        """Evict idle pages from the tier until it has `count` free ones."""
        while len(tier.free) < count:
            shortfall = count - len(tier.free)
            self._evict(tier, tier.idle.peek(shortfall), shortfall)

    def _evict(self, tier: Tier, victims: Pages, shortfall: int) -> None:
        """Take one step towards freeing the tier's next victims.

        They move to the nearest lower tier that has room. If none has, or if their priority is too
        low, they leave the cache.
        """
        below = tier.room_below()
        if below is None:
            self.on_evict(victims)
            return
        not_worth_keeping = victims[self.priorities[victims] < self._least_offloaded]
        if len(not_worth_keeping):
            self.on_evict(not_worth_keeping)
        elif not below.free:
            # A page that the lower tier evicts takes the rest of its prefix out of the cache.
            # That may include these victims, so the next step chooses them afresh.
            self._make_room(below, min(shortfall, below.available))
        else:
            self._offload(victims[: len(below.free)], tier, below)

    def _offload(self, victims: Pages, tier: Tier, below: Tier) -> None:
        """Move idle pages to a lower tier that has as many free ones."""
        tier.idle.remove(victims)
        self.move(victims, below)
        self._shelve(victims)

    def _shelve(self, pages: Pages) -> None:
        """Put unlocked pages in their tier's eviction queue if cached, or else in its free list."""
        for tier, in_tier in self._by_tier(pages):
            is_cached = self.cached[in_tier]
            idle = in_tier[is_cached]
            if len(idle):
                # Each priority has two ranks. The higher is for pages that a record lists.
                is_retained = self.retained[idle] > 0
                ranks = 2 * self.priorities[idle] + is_retained.view(np.uint8)
                tier.idle.push(idle, ranks=ranks)
            if len(idle) < len(in_tier):
                tier.free.frombytes(in_tier[~is_cached].tobytes())

    def _swap(self, ours: Pages, theirs: Pages) -> None:
        """Exchange the physical blocks of two lists of pages. No contents are copied."""
        self.physical[ours], self.physical[theirs] = self.physical[theirs], self.physical[ours]

    def _by_tier(self, pages: Pages) -> list[tuple[Tier, Pages]]:
        """Return each tier with those of the pages that lie in it, in the order given."""
        if self.device.below is None:
            return [(self.device, pages)]
        physical = self.physical[pages]
        by_tier = []
        for tier in self.tiers:
            is_in_tier = (tier.physical.start <= physical) & (physical < tier.physical.stop)
            by_tier.append((tier, pages[is_in_tier]))
        return by_tier
