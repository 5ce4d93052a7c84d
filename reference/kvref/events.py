"""Stored and removed events, from which a router can rebuild the index."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

import numpy as np

from kvref.group import Group
from kvref.keys import Media, ReuseScope
from kvref.pages import NO_PAGE, Pages
from kvref.request import Request


@dataclass(frozen=True)
class Stored:
    """A run of blocks, the last of which may be partial. Some have new pages in this group."""

    event_id: int
    group: int
    parent_hash: int | None
    """The block before the run, named by an earlier event. `None` at the start of a prompt."""
    block_hashes: list[int]
    has_page: list[bool]
    """False for a block that is listed only to join up the run."""
    tokens: list[int]
    scope: ReuseScope
    media: Sequence[Media]


@dataclass(frozen=True)
class Removed:
    event_id: int
    group: int
    block_hashes: list[int]


class EventLog:
    """When it is full the oldest events are lost, which shows as a gap in their ids."""

    def __init__(self, groups: Sequence[Group], capacity: int) -> None:
        self._events: deque[Stored | Removed] = deque(maxlen=capacity)
        self._groups = groups
        self._ids = count()
        self._hashes = [np.zeros(group.pool.total, np.uint64) for group in groups]

    @contextmanager
    def storing(self, request: Request, length: int, table: Pages, first: int) -> Iterator[None]:
        """Announce those of the table's pages, from block `first` on, that enter the tree."""
        rows = [(group, table[group.index, first:].copy()) for group in self._groups]
        private = [(row != NO_PAGE) & ~group.pool.cached[row] for group, row in rows]
        yield
        for (group, row), was_private in zip(rows, private, strict=True):
            if len(new := np.flatnonzero(was_private & group.pool.cached[row])):
                self._stored(request, length, group, table[group.index], first + new)

    def _stored(self, request: Request, length: int, group: Group, row: Pages, new: Pages) -> None:
        """The blocks `new` of the request's first `length` tokens now have the pages in `row`."""
        size, first, last = group.tokens_per_block, int(new[0]), int(new[-1]) + 1
        if first and row[first - 1] == NO_PAGE:
            first = 0  # The block before may never have been announced.
        stop = min(last * size, length)
        hashes = [digest % 2**64 for digest in request.block_hashes(stop, size, max(0, first - 1))]
        parent = hashes.pop(0) if first else None
        self._hashes[group.index][row[new]] = [hashes[block - first] for block in new.tolist()]
        has_page = (np.bincount(new - first) > 0).tolist()
        content = request.tokens[first * size : stop].tolist(), request.scope, request.media
        event = Stored(next(self._ids), group.index, parent, hashes, has_page, *content)
        self._events.append(event)

    def removed(self, group: Group, pages: Pages) -> None:
        hashes = self._hashes[group.index][pages].tolist()
        self._events.append(Removed(next(self._ids), group.index, hashes))

    def take(self) -> list[Stored | Removed]:
        return [self._events.popleft() for _ in range(len(self._events))]
