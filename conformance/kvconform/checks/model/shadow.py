"""The suite's copy of one pool, which tells where each fingerprint lies and what a step took."""

import numpy as np
from numpy.typing import NDArray

from kvconform.driver.fingerprints import Fingerprints
from kvconform.driver.rules import blocks_for
from kvconform.driver.state import Slots


def _among(values: Fingerprints, others: Fingerprints) -> NDArray[np.bool_]:
    """As `np.isin`, which takes several times as long on small arrays."""
    ordered = np.sort(others, axis=None)
    is_among: NDArray[np.bool_] = ordered.take(ordered.searchsorted(values), mode="clip") == values
    return is_among


class Shadow:
    """Its arrays have a row for each tensor that the pool's slots index."""

    def __init__(self, contents: Fingerprints, page_width: int, block: int) -> None:
        self._page_width = page_width
        self._run = block if page_width % block == 0 else page_width
        """The slots of one block. A page may hold several."""
        self._raw = contents
        self.now = contents.copy()
        """With 0 for what an earlier owner has left in a page that was given to another."""
        self.before = contents.copy()
        """The same, before this step."""
        self._entered = np.zeros(contents.shape[1], np.bool_)
        """The slots of the blocks in which a new owner has begun to write in this step."""
        self._copied_to: set[int] = set()

    def write(self, row: int, slots: Slots, values: Fingerprints, first_slots: Slots) -> None:
        """With each of `first_slots` a page passes to a new owner."""
        for first in first_slots.tolist():
            block = slice(start := first - first % self._run, start + self._run)
            self._entered[block], self.now[:, block] = True, 0
        self.now[row, slots] = self._raw[row, slots] = values

    def move(self, source: "Shadow", start: int, target: int, count: int) -> None:
        for theirs, ours in (source._raw, self._raw), (source.now, self.now):
            ours[0, target : target + count] = theirs[0, start : start + count]

    def copy(self, source: "Shadow", start: int, target: int, count: int) -> None:
        """A move by which the target's pages pass to a new owner."""
        self.move(source, start, target, count)
        end = target + count
        self.now[0, end : blocks_for(end, self._run) * self._run] = 0
        self._copied_to.update(range(target // self._page_width, blocks_for(end, self._page_width)))

    def catch_up(self, contents: Fingerprints) -> int:
        """Finds the copies that a backend has made itself. Returns how many pages were taken."""
        taken = self._entered
        if (copied := contents != self._raw).any():
            behind = np.logical_or.accumulate(copied.any(0).reshape(-1, self._run), axis=1).ravel()
            values = contents[copied]
            is_junk = _among(values, self._raw) & ~_among(values, self.before)
            self.now[:, behind & ~self._entered] = 0
            is_entered = self._entered[copied.nonzero()[1]]
            self.now[copied & ~self._entered] = (values * ~is_junk)[~is_entered]
            self._raw, taken = contents, taken | behind
        return len(self._copied_to.union((taken.nonzero()[0] // self._page_width).tolist()))

    def is_entered(self, page: int) -> bool:
        """Whether a new owner has written there in this step, perhaps the same bits again."""
        return self._run == self._page_width and bool(self._entered[page * self._run])

    def end_step(self) -> None:
        self.before, self._entered[:] = self.now.copy(), False
        self._copied_to.clear()

    def locate(self, wanted: Fingerprints, *, before: bool) -> list[tuple[int, int]]:
        """Each of these fingerprints that the pool holds, with its page."""
        held = self.before if before else self.now
        rows, slots = _among(held, wanted).nonzero()
        pages = slots // self._page_width
        return list(zip(held[rows, slots].tolist(), pages.tolist(), strict=True))

    def holds(self, fingerprint: int) -> bool:
        """What an earlier owner has left counts too: a copy may have put the same bits there."""
        return bool((self._raw == np.uint64(fingerprint)).any())
