"""Reuse: how pages pass from the prefix tree to a request, and back."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kvref.config import KvCacheConfig
from kvref.conversations import CommittedBlockRecord
from kvref.events import EventLog
from kvref.group import Group
from kvref.keys import Media, MediaSymbols, ReuseScope, TokenArray, encode
from kvref.matching import Match, Matcher
from kvref.pages import NO_PAGE, Pages, present
from kvref.request import Request
from kvref.table import BlockTable
from kvref.tree import PrefixTree


class Growth(NamedTuple):
    pages: list[int]
    """How many blocks of each group got a page."""
    copied: bool
    """Whether a partly matched block was copied."""


class PrefixCache:
    def __init__(self, groups: Sequence[Group], config: KvCacheConfig) -> None:
        self._groups = groups
        self._tokens_per_block = config.tokens_per_block
        capacity = config.event_buffer_max_size
        self.events = EventLog(groups, capacity) if capacity else None
        self._tree = PrefixTree(groups, self.events.removed if self.events else None)
        self._duplicators: dict[Request, None] = {}
        """Requests that may have their own copy of a block, because another held the tree's."""
        self._matcher = Matcher(groups, config.enable_partial_reuse, config.copy_on_partial_reuse)
        # No more pieces of media can be cached than tokens.
        self.symbols = MediaSymbols(max(g.pool.total for g in groups) * config.tokens_per_block)

    def probe(self, scope: ReuseScope, tokens: TokenArray, media: Iterable[Media]) -> int:
        key = encode(tokens, self.symbols.find(tokens, media))
        return self._matcher.match(self._tree.path(scope, key), key).length

    def look_up(self, request: Request) -> int:
        """Give a request that holds nothing its hit. Its last token is left to be computed.

        Returns the block boundary at which it leaves the tokens that the tree knows.
        """
        key = request.key(len(request.tokens) - 1)
        path = self._tree.path(request.scope, key)
        hit = self._matcher.match(path, key)
        branch = sum(matched for _, matched in path) * self._tokens_per_block
        request.table = BlockTable(self._groups, hit, request.priority)
        request.resident = not self._groups[0].pool.device.below
        request.committed = request.history = request.reserved = hit.length
        block, offset = divmod(hit.length, self._tokens_per_block)
        request.borrowed = block if offset else None
        if offset and not self._matcher.copies:
            self._take_over(request, block)
        return branch

    def allocate(self, request: Request, length: int, wanted: Sequence[Pages]) -> Growth | None:
        """Make the request ready to write to these blocks of each group: all, or nothing.

        They lie within its first `length` tokens.
        """
        table = request.table.up_to(length)
        vacant = [blocks[row[blocks] == NO_PAGE] for row, blocks in zip(table, wanted, strict=True)]
        room = [group.pool.available - len(vacant[group.index]) for group in self._groups]
        if not request.resident:
            room = [n - len(cold) for n, cold in zip(room, request.table.off_device(), strict=True)]
        block, copies = request.borrowed, min(room) > 0
        if min(room) < 0 or not (block is None or copies or self._holds_alone(request, block)):
            return None
        if block is not None:
            # Without a takeover, a prompt that fills the pool could never run after a partial hit.
            (self._copy_on_write if copies else self._take_over)(request, block)
        if not request.resident:
            request.table.onboard()
            request.resident = True
        for group, row, blocks in zip(self._groups, table, vacant, strict=True):
            if len(blocks):
                row[blocks] = group.pool.allocate(len(blocks))
        return Growth([len(blocks) for blocks in vacant], copies and block is not None)

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        """Make the first `end` tokens reusable, as far as the request still holds their pages."""
        table = request.table.up_to(end)
        if request.committed % self._tokens_per_block:
            # The request has written on in the tail that it shared. A page hangs in one place.
            self._withdraw(table[:, request.committed // self._tokens_per_block])
        request.committed = end
        whole, offset = divmod(end, self._tokens_per_block)
        self._duplicators[request] = None
        if not (copy_tail and offset):
            self._insert(request, end, table)
            return
        # Whole blocks merge in the request's own table. Only then is a copy of the table offered.
        self._insert(request, end - offset, table[:, :whole])
        if all(g.pool.available for g in self._groups) and self._stored(request).length < end:
            tail = self._duplicate(table[:, whole])
            self._insert(request, end, np.column_stack((table[:, :whole], tail)))
            self._unlock(tail, request.priority)

    def merge_duplicates(self) -> None:
        """After a release, the tree's copy of a block may be idle. Evicting it would cut off the
        later blocks of each request that holds another copy, so one of them takes it over."""
        for request in list(self._duplicators):
            whole = request.committed - request.committed % self._tokens_per_block
            table = request.table.up_to(whole)
            if not any((~g.pool.cached[present(table[g.index])]).any() for g in self._groups):
                del self._duplicators[request]
            else:
                self._insert(request, whole, table)

    def record(self, request: Request) -> CommittedBlockRecord | None:
        """`None` if the request has committed nothing, or if not all of that is still there."""
        stored = self._stored(request)
        complete = 0 < request.committed == stored.length
        return CommittedBlockRecord(self._tree, self._groups, stored) if complete else None

    def clear(self) -> None:
        self._tree.clear()

    def _stored(self, request: Request) -> Match:
        """What the tree has for the request's committed tokens, whatever the reuse settings."""
        key = request.key(request.committed)
        return Matcher(self._groups).match(self._tree.path(request.scope, key), key)

    def _insert(self, request: Request, length: int, table: Pages) -> None:
        if not self.events:
            self._tree.insert(request.scope, request.key(length), table)
            return
        offered = table.copy()
        private = [
            (row != NO_PAGE) & ~g.pool.cached[row]
            for g, row in zip(self._groups, offered, strict=True)
        ]
        self._tree.insert(request.scope, request.key(length), table)
        for group, row, was_private in zip(self._groups, offered, private, strict=True):
            if len(new := np.flatnonzero(was_private & group.pool.cached[row])):
                self.events.stored(request, length, group, row, new.astype(np.int32))

    def _holds_alone(self, request: Request, block: int) -> bool:
        return all(group.pool.locks[row[block]] == 1 for group, row in request.table.rows())

    def _copy_on_write(self, request: Request, block: int) -> None:
        shared = request.table.pages[:, block].copy()
        request.table.pages[:, block] = self._duplicate(shared)
        self._unlock(shared, request.priority)
        request.borrowed = None

    def _take_over(self, request: Request, block: int) -> None:
        self._withdraw(request.table.pages[:, block])
        request.borrowed = None

    # A column is one block's page in each group.

    def _duplicate(self, column: Pages) -> Pages:
        pages = zip(self._groups, column[:, None], strict=True)
        return np.concatenate([group.pool.duplicate(page) for group, page in pages])

    def _unlock(self, column: Pages, priority: int) -> None:
        for group, page in zip(self._groups, column[:, None], strict=True):
            group.pool.unlock(page, priority)

    def _withdraw(self, column: Pages) -> None:
        for group, page in zip(self._groups, column[:, None], strict=True):
            if page[0] != NO_PAGE and group.pool.cached[page[0]]:
                self._tree.remove(group, page)
