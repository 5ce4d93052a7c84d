"""One step of the model, as a manager has reserved it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvref.group import Group, blocks_for
from kvref.pages import NO_PAGE, Copy, PhysicalBlocks
from kvref.request import LiveRequests, Request, RequestId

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


class Granted(Mapping[Any, range]):
    """Makes its ranges when they are asked for. They would be a fifth of a decode step's work."""

    def __init__(self, grants: list[Grant], live: LiveRequests) -> None:
        self.grants, self.live = grants, live

    @cached_property
    def _spans(self) -> dict[RequestId, range]:
        return {request.id: range(start, stop) for request, start, stop in self.grants}

    def __getitem__(self, name: RequestId) -> range:
        return self._spans[name]

    def __iter__(self) -> Iterator[RequestId]:
        return iter(self._spans)

    def __len__(self) -> int:
        return len(self.grants)

    def __repr__(self) -> str:
        return repr(self._spans)


def grants_of(step: Step, live: LiveRequests) -> list[Grant]:
    if isinstance(step.granted, Granted) and step.granted.live is live:
        return step.granted.grants
    return [(live[name], span.start, span.stop) for name, span in step.granted.items()]


def block_table(grants: Sequence[Grant], group: Group) -> PhysicalBlocks:
    """By request and block, the physical block. A block that is not read has physical block 0."""
    widths = [blocks_for(stop, group.tokens_per_block) for _, _, stop in grants]
    pages = np.full((len(grants), max(widths, default=0)), NO_PAGE)
    for row, ((request, _, _), width) in enumerate(zip(grants, widths, strict=True)):
        pages[row, :width] = request.table.pages[group.index, :width]
    return group.pool.physical_of(pages).clip(min=0)


def slot_mapping(grants: Sequence[Grant], group: Group) -> NDArray[np.int64]:
    """The slot of each token, request after request."""
    if group.kind.is_recurrent and any(request.table.drafted for request, _, _ in grants):
        return np.concatenate([request.table.slots(group, *span) for request, *span in grants])
    size, runs, shifts, counts = group.tokens_per_block, [np.empty(0, np.int64)], [], []
    blocks = tokens = 0
    for request, start, stop in grants:
        runs.append(request.table.pages[group.index, start // size : blocks_for(stop, size)])
        # From a token's index in the step to its place among the slots of the joined runs.
        shifts.append(blocks * size + start % size - tokens)
        counts.append(stop - start)
        blocks, tokens = blocks + len(runs[-1]), tokens + stop - start
    places = np.arange(tokens) + np.repeat(np.array(shifts, np.int64), counts)
    return group.slots(np.concatenate(runs))[places]
