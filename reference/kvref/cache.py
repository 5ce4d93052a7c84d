"""Prefix reuse: how pages pass from the prefix tree to a request, and back.

A block table has a row for each group and a column for each block. So a *column* is the pages of
one block, one in each group.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from kvref.config import KvCacheConfig
from kvref.conversations import CommittedBlockRecord
from kvref.duplicates import MergeWaiters
from kvref.errors import RequestTooLongError
from kvref.events import EventLog
from kvref.group import Group, blocks_for
from kvref.keys import Media, MediaSymbols, ReuseScope, TokenArray, encode, root_of
from kvref.matching import Match, Matcher
from kvref.node import shared_tokens
from kvref.pages import NO_PAGE, Pages
from kvref.request import Request
from kvref.table import BlockTable
from kvref.tree import PrefixTree


class Growth(NamedTuple):
    """What one call of `PrefixCache.allocate` gave to a request."""

    pages: list[int]
    """The number of new pages in each group."""
    copied: bool
    """Whether the request also got a private copy of a partly matched block."""


class PrefixCache:
    """Gives requests their hits and their new pages, and makes what they compute reusable."""

    def __init__(self, groups: Sequence[Group], config: KvCacheConfig) -> None:
        self._groups = groups
        self._cached = cached = [group for group in groups if group.kind.is_cached]
        """The groups that the tree has. They are the first rows of each table."""
        self._tokens_per_block = config.tokens_per_block
        capacity = config.event_buffer_max_size
        self.events = EventLog(cached, capacity) if capacity else None
        on_remove = self.events.removed if self.events else None
        self._tree = PrefixTree(cached, on_remove)
        self._waiters = MergeWaiters(groups)
        partial = config.enable_partial_reuse and len(cached) == len(groups)
        self._matcher = Matcher(cached, partial, config.copy_on_partial_reuse)
        # Each piece of media takes at least one token, so no more pieces than this can be cached.
        most_tokens = max(group.pool.total for group in groups) * config.tokens_per_block
        self.symbols = MediaSymbols(most_tokens)

    def probe(
        self, scope: ReuseScope, tokens: TokenArray, media: Iterable[Media], lookahead: int
    ) -> int:
        """Return how many leading tokens are reusable now, without locking any page."""
        symbols = self.symbols.find(tokens, media) if media else {}
        key = encode(tokens, len(tokens), symbols, lookahead)
        path = self._tree.path(root_of(scope, tokens, symbols, lookahead), key)
        return self._matcher.match(path, key).length

    def shared_with(
        self, request: Request, scope: ReuseScope, tokens: TokenArray, media: Iterable[Media]
    ) -> int:
        """Return how many leading tokens have the same KV as those of the request's prompt."""
        symbols = self.symbols.find(tokens, media) if media else {}
        if root_of(scope, tokens, symbols, request.lookahead) != request.root:
            return 0
        prompt = bytes(request.key(request.prompt_length - request.lookahead))
        return shared_tokens(prompt, encode(tokens, len(tokens), symbols, request.lookahead))

    def pages(self, group: Group) -> Iterator[tuple[int, int]]:
        """Yield each cached page of the group, with the number of tokens that it is cached for."""
        return self._tree.pages(group) if group.kind.is_cached else iter(())

    def check_fits(self, request: Request) -> None:
        """Raise if the request could not finish its prompt even with every pool to itself."""
        length = request.prompt_length
        for group in self._groups:
            needed = blocks_for(length, self._tokens_per_block)
            if group.frees_blocks:
                needed -= len(group.stale(length - 1))
            if needed > group.pool.size:
                raise RequestTooLongError(
                    f"request {request.id!r} needs {needed} pages at once for its {length} "
                    f"tokens, and the pool has {group.pool.size}"
                )

    def look_up(self, request: Request) -> int:
        """Give a request that holds no pages a block table with its longest hit.

        The hit never covers the last token, which must be computed for its logits.

        Returns the position, on a block boundary, at which the request's tokens branch off from
        those in the tree. The hit is shorter than that if a window or a state is missing there.
        """
        key = request.key(len(request.tokens) - 1)
        path = self._tree.path(request.root, key)
        hit = self._matcher.match(path, key)
        branch = sum(matched for _, matched in path) * self._tokens_per_block

        request.table = BlockTable(self._groups, hit, request.priority, request.retention)
        # If there is a lower tier, some pages of the hit may lie in it.
        request.resident = self._groups[0].pool.device.below is None
        request.committed = hit.length
        request.history = hit.length
        request.reserved = hit.length

        block, offset = divmod(hit.length, self._tokens_per_block)
        request.borrowed = block if offset else None
        if offset and not self._matcher.copies:
            self._take_over(request, block)
        return branch

    def share(self, parent: Request, child: Request) -> None:
        """Give a forked child the pages of its parent, as if it had hit all the parent's tokens.

        If the last block is partly filled, the child borrows it, and copies it before writing.
        """
        hit = Match(parent.history, parent.table.up_to(parent.history))
        child.table = BlockTable(self._groups, hit, child.priority, child.retention)
        block, offset = divmod(hit.length, self._tokens_per_block)
        child.borrowed = block if offset else None
        self._waiters.wait_like(parent, child)
        if any(group.kind.is_recurrent for group in self._groups):
            # Attention only appends to a block, so the parent could go on in place. A recurrent
            # state is overwritten, so here the parent too must copy the block before it writes.
            parent.borrowed = child.borrowed

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        """Give the request the device pages that it needs in order to grow to `length` tokens.

        Returns `None`, having taken no page in any group, if some group lacks the room.
        `loading` says that a connector loads the new tokens, so stale blocks need no pages.
        """
        vacancies = request.table.vacancies(length, loading=loading)
        new_pages = [0] * len(self._groups)
        for group, cells in vacancies:
            new_pages[group.index] += len(cells)

        spare = [group.pool.available - new_pages[group.index] for group in self._groups]
        if not request.resident:
            for index, offloaded in enumerate(request.table.off_device()):
                spare[index] -= len(offloaded)
        least_spare = min(spare)
        if least_spare < 0:
            return None

        # A borrowed block is copied if every group has a page to spare. Otherwise the request
        # takes the block over, or a prompt that fills the pool could never run after a partial hit.
        borrowed = request.borrowed
        has_room_to_copy = least_spare > 0
        copied = False
        if borrowed is not None:
            if has_room_to_copy:
                self._copy_on_write(request, borrowed)
                copied = True
            elif not self._holds_alone(request, borrowed):
                return None
        if not request.resident:
            request.table.onboard()
            request.resident = True
        if borrowed is not None and not copied:
            self._take_over(request, borrowed)

        request.table.grow(length, vacancies)
        return Growth(new_pages, copied)

    def has_room_for_prompts(self, requests: Iterable[Request]) -> bool:
        """Return whether the device has pages for the rest of all these prompts at once."""
        room = [group.pool.available for group in self._groups]
        for request in requests:
            for group, cells in request.table.vacancies(request.prompt_length, loading=False):
                room[group.index] -= len(cells)
        return min(room) >= 0

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        """Make the first `end` tokens reusable, as far as the request still holds their pages.

        With `copy_tail`, the tree gets a copy of a partly filled last block, if there is room for
        one. The request can then go on writing to its own page without spoiling the cached one.
        """
        if len(self._cached) < len(self._groups):
            end -= end % self._tokens_per_block  # No hit may end inside a block.
        table = request.table.up_to(end)
        known_blocks, old_tail_tokens = divmod(request.committed, self._tokens_per_block)
        if old_tail_tokens:
            # The last commit ended inside a block, to which the request has since added tokens.
            # A page can be at only one place in the tree, so its shorter entry must go first.
            self._withdraw(table[:, known_blocks])
        request.committed = end

        whole_blocks, tail_tokens = divmod(end, self._tokens_per_block)
        if not (copy_tail and tail_tokens):
            self._insert(request, end, table, known_blocks)
            return

        # An insert may replace pages in the table that it is given. So the whole blocks go in
        # first, from the request's own table, and only then the tail, from a temporary one.
        self._insert(request, end - tail_tokens, table[:, :whole_blocks], known_blocks)
        has_room_to_copy = all(group.pool.available for group in self._groups)
        if has_room_to_copy and self._stored(request).length < end:
            tail = self._duplicate(table[:, whole_blocks])
            table_with_copy = np.column_stack((table[:, :whole_blocks], tail))
            self._insert(request, end, table_with_copy)
            self._unlock(request, tail, whole_blocks)

    def release(self, request: Request) -> None:
        """Unlock all the pages of a request that has ended."""
        # A duplicate page cannot be merged while a fork shares it, so the cached page with the
        # same contents may have been evicted. This is the last chance to put the duplicate there.
        if request in self._waiters.awaited and self._stored(request).length < request.committed:
            self._offer_whole_blocks(request)
        held = request.table.pages[:, : request.table.extent].copy()
        request.table.truncate(0)
        self._waiters.wait(request)  # With no duplicates given, this ends the request's wait.
        self._merge_idle_duplicates(held)

    def record(self, request: Request) -> CommittedBlockRecord | None:
        """Return a record of the pages needed to resume after the request's committed tokens.

        Returns `None` if it has committed nothing, or if a hit could not reach that far now.
        """
        stored = self._stored(request)
        if request.committed == 0 or stored.length != request.committed:
            return None
        return CommittedBlockRecord(self._tree, self._cached, stored)

    def clear(self) -> None:
        """Forget every cached prefix. A page that a request holds is freed when it is unlocked."""
        self._waiters = MergeWaiters(self._groups)
        self._tree.clear()

    def _stored(self, request: Request) -> Match:
        """Return the longest hit on the request's committed tokens, with partial reuse allowed."""
        key = request.key(request.committed)
        path = self._tree.path(request.root, key)
        return Matcher(self._cached).match(path, key)

    def _insert(self, request: Request, length: int, table: Pages, known: int = 0) -> None:
        """Offer the tree the pages in `table`, for the request's first `length` tokens.

        The first `known` blocks were offered before, and are skipped if a node ends with them.
        A request that holds duplicates of cached pages skips nothing, as they may merge by now.
        """
        table = table[: len(self._cached)]
        after = None
        if known and request not in self._waiters.awaited:
            after = self._tree.node_ending_with(table[:, known - 1])
        first = known if after else 0
        key = request.key(length, first * self._tokens_per_block)
        announcing = (
            self.events.storing(request, length, table, first) if self.events else nullcontext()
        )
        with announcing:
            duplicates = self._tree.insert(request.root, key, table[:, first:], after)
        self._waiters.wait(request, duplicates)

    def _merge_idle_duplicates(self, unlocked: Pages) -> None:
        """Let the requests that hold duplicates of these just unlocked pages merge with them.

        Such a request has committed its later blocks beneath the cached page. If that page stayed
        idle, it could be evicted, and would take those blocks out of the tree with it.
        """
        for waiting_request in self._waiters.waiting_for(unlocked):
            self._offer_whole_blocks(waiting_request)

    def _offer_whole_blocks(self, request: Request) -> None:
        """Offer the tree every whole block that the request has committed, from the first on."""
        length = request.committed - request.committed % self._tokens_per_block
        self._insert(request, length, request.table.up_to(length))

    def _holds_alone(self, request: Request, block: int) -> bool:
        """Return whether no other request holds a page of this block of the request's."""
        return all(group.pool.locks[row[block]] == 1 for group, row in request.table.rows())

    def _copy_on_write(self, request: Request, block: int) -> None:
        """Replace the request's borrowed block with a private copy."""
        shared = request.table.pages[:, block].copy()
        request.table.pages[:, block] = self._duplicate(shared)
        self._unlock(request, shared, block)
        self._merge_idle_duplicates(shared[:, None])
        request.borrowed = None

    def _take_over(self, request: Request, block: int) -> None:
        """Let the request write in place to a borrowed block that no other request holds.

        If `copy_on_partial_reuse` is set and every group has room in a lower tier, the cache keeps
        a copy of the block there. Otherwise the block leaves the cache.
        """
        column = request.table.pages[:, block]
        tiers = []
        for group in self._groups:
            tier = group.pool.device.room_below()
            if tier is not None:
                tiers.append(tier)
        if self._matcher.copies and len(tiers) == len(self._groups):
            for group, tier in zip(self._groups, tiers, strict=True):
                replacements = group.pool.leave_in(tier, column[group.index, None])
                column[group.index] = replacements[0]
        else:
            self._withdraw(column)
        request.borrowed = None

    # Pools take arrays of pages. `column[group.index, None]` is the group's one page as an array.

    def _duplicate(self, column: Pages) -> Pages:
        """Return a column of new, locked pages with the same contents as these."""
        copies = [group.pool.duplicate(column[group.index, None]) for group in self._groups]
        return np.concatenate(copies)

    def _unlock(self, request: Request, column: Pages, block: int) -> None:
        """Unlock pages that hold this block of the request's, and are not in its table."""
        for group in self._groups:
            request.table.unlock(group, column[group.index, None], block)

    def _withdraw(self, column: Pages) -> None:
        """Remove from the tree those pages of the column that are in it."""
        for group in self._groups:
            page = column[group.index]
            if page != NO_PAGE and group.pool.cached[page]:
                self._tree.remove(group, column[group.index, None])
