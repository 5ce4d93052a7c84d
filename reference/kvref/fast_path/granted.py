"""The grants of a step as arrays, and what a kernel takes from them."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvref.fast_path.rows import Ints, Rows
from kvref.group import Group
from kvref.pages import PhysicalBlocks
from kvref.request import RequestId
from kvref.step import Grant


class StepArrays(NamedTuple):
    """What a kernel takes for one group. The requests are those that were granted, in order."""

    rows: Ints
    starts: Ints
    stops: Ints
    slots: Ints
    """The slot of each token, request after request."""
    tables: PhysicalBlocks
    """By row and block, the physical block, or 0 if there is none. Later steps overwrite it."""


class Granted(Mapping[Any, range]):
    """A step's `granted` that holds arrays, and makes its ranges only when they are asked for."""

    def __init__(
        self,
        all_rows: Rows,
        rows: Ints,
        starts: Ints,
        stops: Ints,
        time: int,
        requests: NDArray[Any] | None = None,
    ) -> None:
        """`time` is `all_rows.time` when the step was reserved, or 0 if it has no fast grant."""
        self.all_rows = all_rows
        self.rows = rows
        self.starts = starts
        self.stops = stops
        self._time = time
        self._requests = all_rows.requests[rows] if requests is None else requests

    def followed_by(self, rows: Ints, starts: Ints) -> "Granted":
        """Return the grants of a later step, with one position for each of the same requests."""
        return Granted(self.all_rows, rows, starts, starts + 1, self._time, self._requests)

    def take_off_fast_path(self, is_out_of_turn: NDArray[np.bool_]) -> dict[int, Grant]:
        """Take off the fast path the requests whose grants the plain manager must handle.

        Those are the requests that `is_out_of_turn` marks, and any that have not stayed on the fast
        path since the step was reserved. Returns their grants, by their place in the step.
        """
        has_left = self.all_rows.entered[self.rows] > self._time
        grants = {}
        for place in (has_left | is_out_of_turn).nonzero()[0].tolist():
            request = self._requests[place]
            self.all_rows.leave(request)
            grants[place] = Grant(request, self.starts.item(place), self.stops.item(place))
        return grants

    def arrays(self, group: Group, plain: Mapping[int, Grant]) -> StepArrays:
        """Return the group's arrays for this step, which is yet to run.

        `plain` is what `take_off_fast_path` has returned.
        """
        tables = self.all_rows.tables_of(self.rows)[:, group.index]
        runs = {
            place: request.table.slots(group, start, stop)
            for place, (request, start, stop) in plain.items()
        }
        if len(runs) == len(self.rows):
            slots = _joined(list(runs.values()))
        else:
            blocks, offsets = np.divmod(self.starts, group.tokens_per_block)
            slots = tables[self.rows, blocks] * np.int64(group.slots_per_page)
            slots += group.slot_in_page[offsets]
            if runs:
                slots = self._with_runs(slots, runs)
        return StepArrays(self.rows, self.starts, self.stops, slots, group.for_kernels(tables))

    def _with_runs(self, first_slots: Ints, runs: Mapping[int, Ints]) -> Ints:
        """Return the step's slots: each request's run if it is in `runs`, or else its one slot."""
        counts = self.stops - self.starts
        slots = first_slots.repeat(counts)
        ends = counts.cumsum()
        for place, run in runs.items():
            slots[ends[place] - len(run) : ends[place]] = run
        return slots

    @cached_property
    def _spans(self) -> dict[RequestId, range]:
        spans = map(range, self.starts.tolist(), self.stops.tolist())
        return {request.id: span for request, span in zip(self._requests, spans, strict=True)}

    def __getitem__(self, request_id: RequestId) -> range:
        return self._spans[request_id]

    def __iter__(self) -> Iterator[RequestId]:
        return iter(self._spans)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return repr(self._spans)


def _joined(runs: list[Ints]) -> Ints:
    """Concatenate runs of slots. A single run, as of one long prompt, is not copied."""
    if len(runs) == 1:
        return runs[0]
    return np.concatenate([np.empty(0, np.int64), *runs])
