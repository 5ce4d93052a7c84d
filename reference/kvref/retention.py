"""Priorities for ranges of a request's tokens, and the time for which they hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from kvref.arguments import instance, integer, integer_below
from kvref.errors import InvalidRequestError
from kvref.eviction import Pages

DEFAULT_PRIORITY = 35
HIGHEST_PRIORITY = 100


@dataclass(frozen=True)
class RetentionRange:
    """The priority of the blocks whose first token lies in `[start, stop)`.

    Without a `stop`, the range has no end. One that starts at the prompt's end is for the reply.
    """

    start: int
    stop: int | None
    priority: int
    seconds: float | None = None
    """How long after the request lets a page go its priority returns to 35. `None` is never."""

    def __post_init__(self) -> None:
        stop = inf if self.stop is None else integer("RetentionRange.stop", self.stop)
        if not 0 <= integer("RetentionRange.start", self.start) < stop:
            raise InvalidRequestError(f"a retention range must span 0 <= start < stop: {self}")
        integer_below("a priority", self.priority, HIGHEST_PRIORITY + 1)
        if self.seconds is not None and not (isinstance(self.seconds, Real) and self.seconds > 0):
            raise InvalidRequestError(f"a priority must hold for a positive time: {self}")


def checked_ranges(ranges: Sequence[RetentionRange]) -> tuple[RetentionRange, ...]:
    """Return the ranges in the order of their tokens, or raise if two of them overlap."""
    instance("retention", ranges, Sequence)
    for item in ranges:
        instance("a retention range", item, RetentionRange)
    ordered = sorted(ranges, key=lambda item: item.start)
    for earlier, later in pairwise(ordered):
        if earlier.stop is None or earlier.stop > later.start:
            raise InvalidRequestError(f"two retention ranges overlap: {earlier} and {later}")
    return tuple(ordered)


def split_by_range(
    blocks: range, ranges: Sequence[RetentionRange], tokens_per_block: int
) -> Iterator[tuple[range, RetentionRange | None]]:
    """Divide the blocks into runs, the last first, and yield each with its range, if it has one."""
    end = blocks.stop
    for item in reversed(ranges):
        start = max(blocks.start, -(-item.start // tokens_per_block))
        stop = end if item.stop is None else min(end, -(-item.stop // tokens_per_block))
        if start < stop:
            yield range(stop, end), None
            yield range(start, stop), item
            end = start
    yield range(blocks.start, end), None


class Expiries:
    """When the priority of each page of a pool runs out."""

    def __init__(self, pages: int) -> None:
        self._ends = np.full(pages, inf)
        self._order = np.zeros(pages, np.int64)
        """Counts up in the order in which pages were let go, and within a prefix from its end."""
        self._count = 0

    def note(self, pages: Pages, held: NDArray[np.uint8], priority: int, end: float) -> None:
        """Note that a request gives these pages a priority until `end`. `held` has their old ones.

        The higher priority wins, and of two equal ones the later end. A new page has none yet.
        """
        is_replaced = (held < priority) | (held == 0)
        self._ends[pages[is_replaced]] = end
        renewed = pages[held == priority]
        self._ends[renewed] = np.maximum(self._ends[renewed], end)
        self._order[pages[::-1]] = np.arange(self._count, self._count + len(pages))
        self._count += len(pages)

    def forget(self, pages: Pages) -> None:
        self._ends[pages] = inf

    def take_due(self, now: float) -> Pages:
        """Return the pages whose priority has run out, in the order that `PagePool.unlock` takes.

        The page that should be evicted first comes last.
        """
        due = np.flatnonzero(self._ends <= now)
        self.forget(due)
        return due[np.argsort(-self._order[due])]
