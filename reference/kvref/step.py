"""One step of the model, as a manager has reserved it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvref.group import Group
from kvref.pages import Copy, PhysicalBlocks
from kvref.request import Request, RequestId
from kvref.rows import Ints, LiveRequests

Grant = tuple[Request, int, int]
"""A request, and the start and stop of the positions that it computes."""


class Step(NamedTuple):
    granted: Mapping[Any, range]
    """The positions that each request computes. A request that got nothing is left out."""
    copies: Sequence[Copy] = ()
    """The page copies that come before the step. A manager with tensors has made them."""


class SlotCopy(NamedTuple):
    group: int
    source: int
    target: int


class StepArrays(NamedTuple):
    """What a kernel takes for one group. The requests are those that were granted, in order."""

    rows: Ints
    starts: Ints
    stops: Ints
    slots: Ints
    """The slot of each token, request after request."""
    tables: PhysicalBlocks
    """By row and block, the physical block, or 0 for a hole. Later steps change it in place."""


class Granted(Mapping[Any, range]):
    """Holds arrays, and makes its ranges only when they are asked for."""

    def __init__(self, live: LiveRequests, rows: Ints, starts: Ints, stops: Ints) -> None:
        self.live, self.requests = live, live.requests[rows]
        self.rows, self.starts, self.stops = rows, starts, stops
        self.departures: Ints | None = None
        """Until a row leaves the fast path again, its grant there stands. -1 for other rows."""

    @classmethod
    def of(cls, spans: Mapping[Any, range], live: LiveRequests) -> "Granted":
        if isinstance(spans, Granted) and spans.live is live:
            return spans
        columns = [(live.rows[name], span.start, span.stop) for name, span in spans.items()]
        return cls(live, *np.array(columns, np.int64).reshape(-1, 3).T)

    def grants(self, chosen: NDArray[Any] | slice = slice(None)) -> list[Grant]:
        """Their requests leave the fast path."""
        requests = map(self.live.leave, self.requests[chosen].tolist())
        bounds = self.starts[chosen].tolist(), self.stops[chosen].tolist()
        return list(zip(requests, *bounds, strict=True))

    def slow_grants(self, is_amiss: np.ufunc) -> list[Grant]:
        """All but those that stand on the fast path. `is_amiss` compares history and start."""
        if self.departures is None:
            return self.grants()
        has_left = self.live.departures[self.rows] != self.departures
        return self.grants(has_left | is_amiss(self.live.history[self.rows], self.starts))

    def slots(self, group: Group) -> Ints:
        """All of the step is pending, and the tables of its rows are up to date."""
        if self.departures is None:
            runs = [request.table.slots(group, *span) for request, *span in self.grants()]
            return runs[0] if len(runs) == 1 else np.concatenate([self.rows[:0], *runs])
        blocks, offsets = np.divmod(self.starts, group.tokens_per_block)
        physical = self.live.tables[self.rows, group.index, blocks]
        slots: Ints = physical * np.int64(group.slots_per_page) + group.slot_in_page[offsets]
        counts = self.stops - self.starts
        if len(slow := (self.departures < 0).nonzero()[0]):
            slots, ends = slots.repeat(counts), counts.cumsum()[slow].tolist()
            for (request, start, stop), end in zip(self.grants(slow), ends, strict=True):
                slots[end - stop + start : end] = request.table.slots(group, start, stop)
        return slots

    @cached_property
    def _spans(self) -> dict[RequestId, range]:
        spans = map(range, self.starts.tolist(), self.stops.tolist())
        return dict(zip((request.id for request in self.requests), spans, strict=True))

    def __getitem__(self, name: RequestId) -> range:
        return self._spans[name]

    def __iter__(self) -> Iterator[RequestId]:
        return iter(self._spans)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return repr(self._spans)
