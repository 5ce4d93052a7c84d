"""Reuse: how pages pass from the prefix tree to a request, and back."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from kvref.config import KvCacheConfig
from kvref.conversations import CommittedBlockRecord
from kvref.duplicates import Twins
from kvref.errors import RequestTooLongError
from kvref.events import EventLog
from kvref.group import Group, blocks_for
from kvref.keys import Media, MediaSymbols, ReuseScope, TokenArray, encode
from kvref.matching import Match, Matcher
from kvref.pages import NO_PAGE, Pages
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
        self._twins = Twins(groups)
        self._matcher = Matcher(groups, config.enable_partial_reuse, config.copy_on_partial_reuse)
        # No more pieces of media can be cached than tokens.
        self.symbols = MediaSymbols(max(g.pool.total for g in groups) * config.tokens_per_block)

    def probe(self, scope: ReuseScope, tokens: TokenArray, media: Iterable[Media]) -> int:
        key = encode(tokens, len(tokens), self.symbols.find(tokens, media) if media else {})
        return self._matcher.match(self._tree.path(scope, key), key).length

    def pages(self, group: Group) -> Iterator[tuple[int, int]]:
        return self._tree.pages(group)

    def check_fits(self, request: Request) -> None:
        for group in self._groups:
            needed = blocks_for(length := request.prompt_length, self._tokens_per_block)
            needed -= len(group.stale(length - 1)) if group.frees_blocks else 0
            if needed > group.pool.size:
                raise RequestTooLongError(
                    f"request {request.id!r} needs {needed} pages at once for its {length} "
                    f"tokens, and the pool has {group.pool.size}"
                )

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

    def share(self, parent: Request, child: Request) -> None:
        """A fork is a hit on a live request: it borrows the last block, and copies it to write."""
        hit = Match(parent.history, parent.table.up_to(parent.history))
        child.table = BlockTable(self._groups, hit, child.priority)
        block, offset = divmod(hit.length, self._tokens_per_block)
        child.borrowed = block if offset else None
        self._twins.wait_like(parent, child)
        if any(group.kind.is_recurrent for group in self._groups):
            # Keys are only added to a block, but a state is overwritten.
            parent.borrowed = child.borrowed

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        """Make the request ready to grow to `length` tokens: in every group, or in none."""
        vacancies = request.table.vacancies(length, loading=loading)
        pages = [0] * len(self._groups)
        for group, cells in vacancies:
            pages[group.index] += len(cells)
        room = [group.pool.available - pages[group.index] for group in self._groups]
        if not request.resident:
            room = [n - len(cold) for n, cold in zip(room, request.table.off_device(), strict=True)]
        block, copies = request.borrowed, min(room) > 0
        if min(room) < 0 or not (block is None or copies or self._holds_alone(request, block)):
            return None
        if block is not None and copies:
            self._copy_on_write(request, block)
        if not request.resident:
            request.table.onboard()
            request.resident = True
        if block is not None and not copies:
            # Without a takeover, a prompt that fills the pool could never run after a partial hit.
            self._take_over(request, block)
        request.table.grow(length, vacancies)
        return Growth(pages, copies and block is not None)

    def has_room_for_prompts(self, requests: Iterable[Request]) -> bool:
        room = [group.pool.available for group in self._groups]
        for request in requests:
            for group, cells in request.table.vacancies(request.prompt_length, loading=False):
                room[group.index] -= len(cells)
        return min(room) >= 0

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        """Make the first `end` tokens reusable, as far as the request still holds their pages."""
        table = request.table.up_to(end)
        known, written = divmod(request.committed, self._tokens_per_block)
        if written:
            # The request has written on in the tail that it shared. A page hangs in one place.
            self._withdraw(table[:, known])
        request.committed = end
        whole, offset = divmod(end, self._tokens_per_block)
        if not (copy_tail and offset):
            self._insert(request, end, table, known)
            return
        # Whole blocks merge in the request's own table. Only then is a copy of the table offered.
        self._insert(request, end - offset, table[:, :whole], known)
        if all(g.pool.available for g in self._groups) and self._stored(request).length < end:
            tail = self._duplicate(table[:, whole])
            self._insert(request, end, np.column_stack((table[:, :whole], tail)))
            self._unlock(tail, request.priority)

    def release(self, request: Request) -> None:
        # A duplicate that a fork shares cannot be merged, so its twin may have been evicted.
        if request in self._twins.awaited and self._stored(request).length < request.committed:
            self._offer_whole_blocks(request)
        pages = request.table.pages[:, : request.table.extent].copy()
        request.table.truncate(0)
        self._twins.wait(request)
        self._merge_idle_duplicates(pages)

    def record(self, request: Request) -> CommittedBlockRecord | None:
        """`None` if the request has committed nothing, or if not all of that is still there."""
        stored = self._stored(request)
        complete = 0 < request.committed == stored.length
        return CommittedBlockRecord(self._tree, self._groups, stored) if complete else None

    def clear(self) -> None:
        self._twins = Twins(self._groups)
        self._tree.clear()

    def _stored(self, request: Request) -> Match:
        """What the tree has for the request's committed tokens, whatever the reuse settings."""
        key = request.key(request.committed)
        return Matcher(self._groups).match(self._tree.path(request.scope, key), key)

    def _insert(self, request: Request, length: int, table: Pages, known: int = 0) -> None:
        """The first `known` blocks have been offered before. Duplicates are offered again."""
        goes_on = known and request not in self._twins.awaited
        after = self._tree.node_ending_with(table[:, known - 1]) if goes_on else None
        first = known if after else 0
        key = request.key(length, first * self._tokens_per_block)
        with self.events.storing(request, length, table, first) if self.events else nullcontext():
            duplicates = self._tree.insert(request.scope, key, table[:, first:], after)
        self._twins.wait(request, duplicates)

    def _merge_idle_duplicates(self, unlocked: Pages) -> None:
        """Evicting one would cut off the later blocks of the requests that have a copy of it."""
        for heir in self._twins.heirs(unlocked):
            self._offer_whole_blocks(heir)

    def _offer_whole_blocks(self, request: Request) -> None:
        whole = request.committed - request.committed % self._tokens_per_block
        self._insert(request, whole, request.table.up_to(whole))

    def _holds_alone(self, request: Request, block: int) -> bool:
        return all(group.pool.locks[row[block]] == 1 for group, row in request.table.rows())

    def _copy_on_write(self, request: Request, block: int) -> None:
        shared = request.table.pages[:, block].copy()
        request.table.pages[:, block] = self._duplicate(shared)
        self._unlock(shared, request.priority)
        self._merge_idle_duplicates(shared[:, None])
        request.borrowed = None

    def _take_over(self, request: Request, block: int) -> None:
        """The request writes on in place. The cache keeps a copy in a lower tier, if it can."""
        column = request.table.pages[:, block]
        tiers = [tier for group in self._groups if (tier := group.pool.device.room_below())]
        if self._matcher.copies and len(tiers) == len(self._groups):
            for group, tier in zip(self._groups, tiers, strict=True):
                column[group.index] = group.pool.leave_in(tier, column[group.index, None])[0]
        else:
            self._withdraw(column)
        request.borrowed = None

    # A column is one block's page in each group.

    def _duplicate(self, column: Pages) -> Pages:
        return np.concatenate([g.pool.duplicate(column[g.index, None]) for g in self._groups])

    def _unlock(self, column: Pages, priority: int) -> None:
        for group in self._groups:
            group.pool.unlock(column[group.index, None], priority)

    def _withdraw(self, column: Pages) -> None:
        for group in self._groups:
            if (page := column[group.index]) != NO_PAGE and group.pool.cached[page]:
                self._tree.remove(group, column[group.index, None])
