"""One step of the model, as a manager has reserved it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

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

    def __init__(
        self, live: LiveRequests, rows: Ints, starts: Ints, stops: Ints, time: int | None = None
    ) -> None:
        self.live, self.requests = live, live.requests[rows]
        self.rows, self.starts, self.stops = rows, starts, stops
        self.time = time
        """`live.time`, if the fast path made some of the grants. Those stand until a row leaves."""

    @classmethod
    def of(cls, spans: Mapping[Any, range], live: LiveRequests) -> "Granted":
        if type(spans) is Granted and spans.live is live:
            return spans
        columns = [(live.rows[name], span.start, span.stop) for name, span in spans.items()]
        rows, starts, stops = np.array(columns, np.int64).reshape(-1, 3).T
        return cls(live, rows, starts, stops)

    def grants(self, indices: Iterable[int] | None = None) -> dict[int, Grant]:
        """By index in the step: these, or else all. Their requests leave the fast path."""
        return {
            i: (self.live.leave(self.requests[i]), self.starts.item(i), self.stops.item(i))
            for i in (range(len(self.rows)) if indices is None else indices)
        }

    def slow_grants(self, is_amiss: np.ufunc) -> dict[int, Grant]:
        """All but those that stand on the fast path. `is_amiss` compares history and start."""
        if self.time is None:
            return self.grants()
        has_left = self.live.entered[self.rows] > self.time
        is_slow = has_left | is_amiss(self.live.history[self.rows], self.starts)
        return self.grants(is_slow.nonzero()[0].tolist())

    def arrays(self, group: Group, slow: Mapping[int, Grant]) -> StepArrays:
        """All of the step is pending, and `slow` are its `slow_grants`."""
        tables = self.live.tables_of(self.rows)[:, group.index]
        runs = [request.table.slots(group, start, stop) for request, start, stop in slow.values()]
        if len(runs) == len(self.rows):
            slots = runs[0] if len(runs) == 1 else np.concatenate([self.rows[:0], *runs])
        else:
            blocks, offsets = np.divmod(self.starts, group.tokens_per_block)
            slots = tables[self.rows, blocks] * np.int64(group.slots_per_page)
            slots += group.slot_in_page[offsets]
            if slow:
                counts = self.stops - self.starts
                slots, ends = slots.repeat(counts), counts.cumsum()
                for index, run in zip(slow, runs, strict=True):
                    slots[ends[index] - len(run) : ends[index]] = run
        return StepArrays(self.rows, self.starts, self.stops, slots, tables)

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
