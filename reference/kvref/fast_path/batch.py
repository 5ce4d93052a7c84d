"""A batch that decodes step after step, with no request coming or going."""

from array import array
from collections import deque
from typing import NamedTuple

import numpy as np

from kvref.fast_path.granted import Granted, StepArrays
from kvref.fast_path.rows import Ints, Rows
from kvref.group import Group
from kvref.keys import TokenArray
from kvref.pages import PhysicalBlocks


class _NextArrays(NamedTuple):
    """The slots and tables of the next step. They hold only if no row begins a block in it."""

    step: int
    slots: Ints
    tables: PhysicalBlocks


class DecodeBatch:
    """Remembers that a step has granted one token to each of some rows, all on the fast path.

    The next step of the same rows then needs no checks, and most of its arrays are the last ones
    plus 1. The rows are out of date until `write_back`, and the batch ends as soon as anything else
    changes one of them.
    """

    def __init__(self, all_rows: Rows, granted: Granted, tokens_per_block: int) -> None:
        self._all_rows = all_rows
        self._tokens_per_block = tokens_per_block
        self._last = granted
        # A caller may change the arrays of a step that has run, so these are copies.
        rows = granted.rows.copy()
        self._rows = rows
        self._first_stops = granted.stops.copy()
        self._key = rows.dtype, rows.tobytes()
        self._steps = 0
        """How many steps the batch has granted after its first."""
        self._most_steps = int((all_rows.end[rows] - granted.stops).min())
        self._sampled = array("I")
        """The tokens that have not been written back, step after step."""

        self._tracks_reports = bool((all_rows.history[rows] == granted.starts).all())
        """Whether `report` can recognise the batch's steps as they are passed to `computed`.

        It cannot if an earlier step was still pending. Each is then checked against the rows.
        """
        self._pending = deque([granted] if self._tracks_reports else [])
        self._reported = 0
        """How many steps have been reported, and not written back."""

        self._steps_to_a_block = -granted.stops % tokens_per_block
        """For each row, after how many steps it first begins a block."""
        self._steps_with_new_blocks = set(self._steps_to_a_block.tolist())
        self._next_arrays: dict[int, _NextArrays] = {}
        """The next step's arrays by group, for the groups that have a slot for each token."""

    def step(self, rows: Ints, sampled: TokenArray) -> Granted | None:
        """Append a token to each row and grant it, or change nothing and return `None`."""
        if type(rows) is not np.ndarray or (rows.dtype, rows.tobytes()) != self._key:
            return None
        if self._steps == self._most_steps or rows.shape != (len(sampled),):
            return None
        starts = self._first_stops + self._steps
        phase = self._steps % self._tokens_per_block
        if phase in self._steps_with_new_blocks:
            beginning = (self._steps_to_a_block == phase).nonzero()[0]
            if len(beginning) > self._all_rows.room():
                return None
            blocks = starts[beginning] // self._tokens_per_block
            self._all_rows.add_blocks(self._rows[beginning], blocks)
            self._next_arrays.clear()
        self._steps += 1
        self._sampled += sampled
        self._last = self._last.followed_by(self._rows.copy(), starts)
        if self._tracks_reports:
            self._pending.append(self._last)
        return self._last

    def report(self, granted: Granted) -> bool:
        """Note that a step has run, if it is the batch's next. Return whether it is."""
        if not self._pending or granted is not self._pending[0]:
            return False
        self._pending.popleft()
        self._reported += 1
        return True

    def is_last_and_pending(self, granted: Granted | None) -> bool:
        return granted is self._last and bool(self._pending)

    def arrays(self, group: Group) -> StepArrays:
        """Return the group's arrays for the step that was reserved last."""
        granted = self._last
        prepared = self._next_arrays.get(group.index)
        if prepared and prepared.step == self._steps:
            slots, tables = prepared.slots, prepared.tables
            arrays = StepArrays(granted.rows, granted.starts, granted.stops, slots, tables)
        else:
            arrays = granted.arrays(group, {})
        if group.slots_per_page == self._tokens_per_block:
            next_slots = arrays.slots + 1
            self._next_arrays[group.index] = _NextArrays(self._steps + 1, next_slots, arrays.tables)
        return arrays

    def write_back(self) -> None:
        """Bring the rows up to date."""
        if self._sampled:
            tokens = np.array(self._sampled).reshape(-1, len(self._rows))
            self._all_rows.append_and_reserve(self._rows, tokens)
            del self._sampled[:]
        self._all_rows.history[self._rows] += self._reported
        self._reported = 0
