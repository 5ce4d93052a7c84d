"""Who holds each page of one group, and where it lies.

A page is *locked* while a request holds it, *idle* while only the prefix tree does, and *free*
otherwise. Its number is its identity, and its *frame* is its place in memory. Tables and the tree
name pages, so a page changes place by swapping frames with another, and neither has to know.
"""

from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvref.eviction import EvictionQueue, Pages

__all__ = ["NO_PAGE", "Copy", "PagePool", "Pages", "Usage", "present"]

NO_PAGE = -1


def present(row: Pages) -> Pages:
    """The pages in a table row, without its holes."""
    return row.compress(row != NO_PAGE)


class Usage(NamedTuple):
    in_use: int
    cached: int
    free: int


class Copy(NamedTuple):
    """Copy each frame in `sources` to the one at the same index in `targets`."""

    group: int
    sources: Pages
    targets: Pages


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.frames = np.arange(size, dtype=np.int32)
        self.locks = np.zeros(size, np.int32)
        self.cached = np.zeros(size, np.bool_)
        self.generations = np.zeros(size, np.int32)
        """How often each page has left the tree. With its number, this is a weak reference."""
        self.retained = np.zeros(size, np.int32)
        """How many conversation records list each page. Such pages are evicted last."""
        self.on_evict: Callable[[Pages], None] = self.withdraw
        """Must `withdraw` the pages that it is given, and may withdraw others with them."""
        self._free = array("i", range(size - 1, -1, -1))
        self._idle = EvictionQueue(size)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def usage(self) -> Usage:
        return Usage(self.size - self.available, len(self._idle), len(self._free))

    def allocate(self, count: int) -> Pages:
        """Locked pages with no content. The caller has checked that they are `available`."""
        while (short := count - len(self._free)) > 0:
            self.on_evict(self._idle.peek(short))
        keep = len(self._free) - count
        pages = np.frombuffer(self._free[keep:], np.int32)[::-1]
        del self._free[keep:]
        self.locks[pages] = 1
        return pages

    def lock(self, pages: Pages) -> None:
        locks = self.locks[pages]
        self._idle.remove(pages[locks == 0])
        self.locks[pages] = locks + 1

    def unlock(self, pages: Pages) -> None:
        """Let go of pages, given head first. Those that go idle are evicted tail first."""
        locks = self.locks[pages] - 1
        self.locks[pages] = locks
        pages = pages[locks == 0][::-1]
        cached = self.cached[pages]
        self._free.frombytes(pages[~cached].tobytes())
        if len(idle := pages[cached]):
            self._idle.push(idle, ranks=self.retained[idle] > 0)

    def publish(self, pages: Pages) -> None:
        """These locked pages are now in the tree."""
        self.cached[pages] = True

    def withdraw(self, pages: Pages) -> None:
        """These pages have left the tree. One that is locked is freed when it is unlocked."""
        self.cached[pages] = False
        self.generations[pages] += 1
        self.retained[pages] = 0
        idle = pages[self.locks[pages] == 0]
        self._idle.remove(idle)
        self._free.frombytes(idle.tobytes())

    def retain(self, pages: Pages, change: int) -> None:
        self.lock(pages)  # So that the idle ones queue again, at their new rank.
        self.retained[pages] += change
        self.unlock(pages)

    def merge(self, idle: Pages, duplicates: Pages) -> None:
        """Trade the locks on `duplicates` for locks on the idle pages with the same content.

        The idle pages move into the duplicates' frames, so the holder's slots do not change.
        """
        self.lock(idle)
        self.frames[idle], self.frames[duplicates] = self.frames[duplicates], self.frames[idle]
        self.unlock(duplicates)
