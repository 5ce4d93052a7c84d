"""The order in which idle pages are given up."""

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

Pages = NDArray[np.int32]


class EvictionQueue:
    """Lowest rank first, and within a rank in the order of arrival.

    Pages arrive and leave in runs. Removal only voids a page's stamp, so no call walks the queue.
    """

    def __init__(self, pages: int) -> None:
        self._stamps = np.zeros(pages, np.int64)
        self._runs: dict[int, deque[tuple[int, Pages]]] = {}
        self._last_stamp = 0
        self._length = 0
        self._pushed_since_sweep = 0

    def __len__(self) -> int:
        return self._length

    def push(self, pages: Pages, ranks: NDArray[Any]) -> None:
        self._last_stamp += 1
        self._stamps[pages] = self._last_stamp
        for rank in np.flatnonzero(np.bincount(ranks)).tolist():
            run = pages.compress(ranks == rank)
            self._runs.setdefault(rank, deque()).append((self._last_stamp, run))
        self._length += len(pages)
        self._pushed_since_sweep += len(pages)
        if self._pushed_since_sweep > 4 * len(self._stamps):
            self._sweep()

    def remove(self, pages: Pages) -> None:
        self._stamps[pages] = 0
        self._length -= len(pages)

    def peek(self, count: int) -> Pages:
        """The next pages in line: at least one and at most `count`. They stay until removed."""
        while True:
            rank = min(self._runs)
            runs = self._runs[rank]
            stamp, pages = runs.popleft()
            if len(pages := pages.compress(self._stamps[pages] == stamp)):
                runs.appendleft((stamp, pages))
                return pages[:count]
            if not runs:
                del self._runs[rank]

    def _sweep(self) -> None:
        """Drop voided entries, which would pile up in a cache that hits and never evicts."""
        for rank, runs in list(self._runs.items()):
            valid = ((stamp, pages[self._stamps[pages] == stamp]) for stamp, pages in runs)
            self._runs[rank] = deque(run for run in valid if len(run[1]))
            if not self._runs[rank]:
                del self._runs[rank]
        self._pushed_since_sweep = 0
