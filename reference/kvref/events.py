"""Events that tell a router which blocks have entered and left the cache."""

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
    """Some blocks of a run now have cached pages in this group. The last may be partly filled."""

    event_id: int
    group: int
    parent_hash: int | None
    """The hash of the block before the run, from an earlier event. `None` at a prompt's start."""
    block_hashes: list[int]
    has_page: list[bool]
    """Whether each block has a new page. The others are listed to keep the hash chain unbroken."""
    tokens: list[int]
    scope: ReuseScope
    media: Sequence[Media]


@dataclass(frozen=True)
class Removed:
    """These blocks no longer have cached pages in this group."""

    event_id: int
    group: int
    block_hashes: list[int]


class EventLog:
    """A bounded buffer of events. When it is full the oldest are lost, leaving a gap in the ids."""

    def __init__(self, groups: Sequence[Group], capacity: int) -> None:
        self._events: deque[Stored | Removed] = deque(maxlen=capacity)
        self._groups = groups
        self._ids = count()
        self._hashes = [np.zeros(group.pool.total, np.uint64) for group in groups]
        """For each group and cached page, the hash under which it was announced as stored."""

    @contextmanager
    def storing(self, request: Request, length: int, table: Pages, first: int) -> Iterator[None]:
        """Wrap an insert into the tree, and announce the pages that it makes cached.

        Only the pages in `table` from block `first` on are watched.
        """
        before = []
        for group in self._groups:
            # The row is copied because the insert replaces the pages that merge with cached ones.
            row = table[group.index, first:].copy()
            was_private = (row != NO_PAGE) & ~group.pool.cached[row]
            before.append((group, row, was_private))
        yield
        for group, row, was_private in before:
            newly_cached = np.flatnonzero(was_private & group.pool.cached[row])
            if len(newly_cached):
                self._stored(request, length, group, table[group.index], first + newly_cached)

    def _stored(self, request: Request, length: int, group: Group, row: Pages, new: Pages) -> None:
        """Log one event for the blocks whose indices, ascending, are in `new`.

        `row` has the group's page for each block of the request's first `length` tokens.
        """
        block_size = group.tokens_per_block
        first = int(new[0])
        if first and row[first - 1] == NO_PAGE:
            # The block before may never have been announced, so it cannot be named as the parent.
            first = 0
        end_block = int(new[-1]) + 1
        stop = min(end_block * block_size, length)

        # Events carry the low 64 bits of each hash. The parent's hash comes first, if there is one.
        digests = request.block_hashes(stop, block_size, max(0, first - 1))
        hashes = [digest % 2**64 for digest in digests]
        parent_hash = None
        if first:
            parent_hash = hashes.pop(0)
        self._hashes[group.index][row[new]] = [hashes[block - first] for block in new.tolist()]

        has_page = np.zeros(end_block - first, np.bool_)
        has_page[new - first] = True
        event = Stored(
            event_id=next(self._ids),
            group=group.index,
            parent_hash=parent_hash,
            block_hashes=hashes,
            has_page=has_page.tolist(),
            tokens=request.tokens[first * block_size : stop].tolist(),
            scope=request.scope,
            media=request.media,
        )
        self._events.append(event)

    def removed(self, group: Group, pages: Pages) -> None:
        """Log that these pages have left the tree."""
        hashes = self._hashes[group.index][pages].tolist()
        self._events.append(Removed(next(self._ids), group.index, hashes))

    def take(self) -> list[Stored | Removed]:
        """Return the buffered events, oldest first, and empty the buffer."""
        return [self._events.popleft() for _ in range(len(self._events))]
