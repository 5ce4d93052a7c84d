"""The order in which idle pages are evicted."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

Pages = NDArray[np.int64]
"""An array of page ids. NumPy indexes with int64, so any other type would be converted each time.
"""

_LOOKAHEAD = 256
"""How many more entries `peek` examines at a time than it still needs.

It is large enough to skip many removed pages quickly, and small enough to keep a short peek cheap.
"""


class EvictionQueue:
    """Orders idle pages by rank, lowest first, and within a rank by arrival.

    Each `push` has a serial number, its *stamp*, which is noted both for its run of pages and for
    each page. An entry in a run is valid only while the two stamps agree. So `remove` need not
    search the queue: it clears the pages' stamps, and their entries are dropped later.
    """

    def __init__(self, pages: int) -> None:
        self._stamps = np.zeros(pages, np.int64)
        """For each page, the stamp of the push that queued it, or 0 if it is not queued."""
        self._runs: dict[int, deque[tuple[int, Pages]]] = {}
        """For each rank, its runs as `(stamp, pages)`, oldest first."""
        self._last_stamp = 0
        self._pushed_since_sweep = 0
        self.length = 0
        """The number of queued pages. Entries that are no longer valid do not count."""

    def push(self, pages: Pages, ranks: NDArray[np.uint8]) -> None:
        """Queue one or more pages, each at its rank. The queue keeps the array, and not a copy."""
        self._last_stamp += 1
        self._stamps[pages] = self._last_stamp
        self.length += len(pages)
        self._pushed_since_sweep += len(pages)

        # On short arrays, argmin and argmax are faster than min and max.
        lowest = ranks.item(ranks.argmin())
        highest = ranks.item(ranks.argmax())
        if lowest == highest:
            runs = self._runs.setdefault(lowest, deque())
            runs.append((self._last_stamp, pages))
        else:
            for rank in np.unique(ranks).tolist():
                runs = self._runs.setdefault(rank, deque())
                runs.append((self._last_stamp, pages[ranks == rank]))

        if self._pushed_since_sweep > 4 * len(self._stamps):
            self._sweep()

    def remove(self, pages: Pages) -> None:
        """Take these pages, all of which are queued, out of the queue."""
        self._stamps[pages] = 0
        self.length -= len(pages)

    def peek(self, count: int) -> Pages:
        """Return from 1 to `count` pages of one rank that are next to be evicted.

        The queue must not be empty. The pages stay in it until they are removed, and their order
        does not change: only invalid entries that the search meets are dropped.
        """
        while True:
            rank = min(self._runs)
            runs = self._runs[rank]
            found = []
            missing = count
            while runs and missing > 0:
                stamp, run = runs.popleft()
                head = run[: missing + _LOOKAHEAD]
                if len(head) < len(run):
                    runs.appendleft((stamp, run[len(head) :]))
                valid = head[self._stamps[head] == stamp]
                if len(valid):
                    found.append((stamp, valid))
                    missing -= len(valid)
            if found:
                runs.extendleft(reversed(found))
                return np.concatenate([valid for _, valid in found])[:count]
            del self._runs[rank]

    def _sweep(self) -> None:
        """Drop all invalid entries, which would pile up in a cache that hits and never evicts."""
        for rank, runs in self._runs.items():
            kept: deque[tuple[int, Pages]] = deque()
            for stamp, run in runs:
                valid = run[self._stamps[run] == stamp]
                if len(valid):
                    kept.append((stamp, valid))
            self._runs[rank] = kept
        self._pushed_since_sweep = 0
