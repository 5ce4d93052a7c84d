"""The order in which idle pages are given up."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

Pages = NDArray[np.int64]
"""Page numbers have the type that NumPy indexes with, which spares every use a conversion."""

_LOOKAHEAD = 256
"""Enough to pass quickly over a long run that is void, and too few to slow a short look."""


class EvictionQueue:
    """Lowest rank first, and within a rank in the order of arrival.

    Pages arrive and leave in runs. Removal only voids a page's stamp, so no call walks the queue.
    """

    def __init__(self, pages: int) -> None:
        self._stamps = np.zeros(pages, np.int64)
        self._runs: dict[int, deque[tuple[int, Pages]]] = {}
        self._last_stamp = 0
        self._pushed_since_sweep = 0
        self.length = 0

    def push(self, pages: Pages, ranks: NDArray[np.uint8]) -> None:
        """The queue keeps the array, which must not be empty."""
        self._last_stamp += 1
        self._stamps[pages] = self._last_stamp
        self.length += len(pages)
        self._pushed_since_sweep += len(pages)
        lowest, highest = ranks.item(ranks.argmin()), ranks.item(ranks.argmax())
        for rank in [lowest] if lowest == highest else np.unique(ranks).tolist():
            run = pages if lowest == highest else pages[ranks == rank]
            self._runs.setdefault(rank, deque()).append((self._last_stamp, run))
        if self._pushed_since_sweep > 4 * len(self._stamps):
            self._sweep()

    def remove(self, pages: Pages) -> None:
        self._stamps[pages] = 0
        self.length -= len(pages)

    def peek(self, count: int) -> Pages:
        """The next pages in line: at least one and at most `count`. They stay until removed."""
        while True:
            rank = min(self._runs)
            runs, found, missing = self._runs[rank], [], count
            while runs and missing > 0:
                stamp, run = runs.popleft()
                head = run[: missing + _LOOKAHEAD]
                if len(head) < len(run):
                    runs.appendleft((stamp, run[len(head) :]))
                if len(head := head[self._stamps[head] == stamp]):
                    found.append((stamp, head))
                    missing -= len(head)
            if found:
                runs.extendleft(reversed(found))
                return np.concatenate([head for _, head in found])[:count]
            del self._runs[rank]

    def _sweep(self) -> None:
        """Drop voided entries, which would pile up in a cache that hits and never evicts."""
        for rank, runs in self._runs.items():
            valid = ((stamp, pages[self._stamps[pages] == stamp]) for stamp, pages in runs)
            self._runs[rank] = deque(run for run in valid if len(run[1]))
        self._pushed_since_sweep = 0
