"""A row of arrays for each live request, so that a decode step needs no loop over requests."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvref.errors import InvalidRequestError
from kvref.group import Group, blocks_for
from kvref.pages import PhysicalBlocks
from kvref.request import Request, RequestId
from kvref.stats import StatsBook

Ints = NDArray[np.int64]
Item = TypeVar("Item", bound=np.generic)

_LOGGED_TOKENS = 1024
"""About how many tokens a row buffers. When its logs are full, it is written back."""
_FIRST_ROWS = 4
_NEVER = sys.maxsize


class Reserved(NamedTuple):
    """The positions that the fast path has granted to some rows, in their order."""

    starts: Ints
    stops: Ints
    others: list[int]
    """The indices, among those rows, of the ones that were granted nothing."""


class Rows:
    """The state of live requests as arrays, with a row for each request.

    While a request only decodes, it is *on the fast path*. Its row then has its current lengths,
    and buffers its new tokens and pages in two *logs*. Its `Request` is out of date until `leave`
    writes the row back to it.
    """

    def __init__(self, groups: Sequence[Group], stats: StatsBook) -> None:
        self._groups = groups
        self._stats = stats
        self._tokens_per_block = groups[0].tokens_per_block
        self._logged_blocks = blocks_for(_LOGGED_TOKENS, self._tokens_per_block)
        self._logged_tokens = self._logged_blocks * self._tokens_per_block
        self._vacant: list[int] = []
        self.numbers: dict[RequestId, int] = {}
        """The row of each request that has one."""
        self.count_on_fast_path = 0
        self.time = 0
        """A clock, which ticks whenever any row enters the fast path."""

        # Each of these arrays has an entry for each row.
        self.requests: NDArray[Any] = np.empty(0, object)
        self._is_taken = np.empty(0, np.bool_)
        self.length = np.empty(0, np.int64)
        """The number of the request's tokens, or 0 off the fast path."""
        self.end = np.empty(0, np.int64)
        """The length up to which the request may stay on the fast path, or 0 off it."""
        self.history = np.empty(0, np.int64)
        self._reserved = np.empty(0, np.int64)
        self.entered = np.empty(0, np.int64)
        """The `time` at which the request entered the fast path, or `_NEVER` off it."""
        self._new_blocks = np.empty(0, np.int64)
        self._token_log = np.empty((0, self._logged_tokens), np.uint32)
        self._page_log = np.empty((0, self._logged_blocks, len(groups)), np.int64)
        self._tables = np.empty((0, len(groups), 0), np.int32)
        self._has_table = np.empty(0, np.bool_)
        """Whether the row's part of `_tables` is up to date. Only the fast path keeps it so."""
        self._grow(_FIRST_ROWS)

    def add(self, request: Request) -> None:
        if not self._vacant:
            self._grow(len(self.requests))
        row = self._vacant.pop()
        self.numbers[request.id] = row
        self.requests[row] = request
        self._is_taken[row] = True
        self.entered[row] = _NEVER

    def discard(self, request_id: RequestId) -> None:
        """Free the row of a request that has ended, if it had one."""
        if request_id in self.numbers:
            row = self.numbers.pop(request_id)
            self.requests[row] = None
            self._is_taken[row] = False
            self._vacant.append(row)

    def checked(self, rows: Ints) -> Ints:
        """Return a copy of a caller's rows, or raise unless they are distinct and in use."""
        with suppress(TypeError, ValueError, MemoryError):
            rows = np.array(rows)
            uses = np.bincount(rows, minlength=len(self.requests))
            # A taken row may be named once, and a vacant one never.
            if rows.dtype.kind == "i" and not np.count_nonzero(uses > self._is_taken):
                return rows
        raise InvalidRequestError(f"these are not distinct rows of live requests: {rows}")

    def enter(self, request: Request, end: int) -> None:
        """Put a request on the fast path up to the length `end`, or until its logs are full."""
        row = self.numbers[request.id]
        start_of_logs = request.reserved - request.reserved % self._logged_tokens
        self.end[row] = min(end, start_of_logs + self._logged_tokens)
        self.length[row] = len(request.tokens)
        self.history[row] = request.history
        self._reserved[row] = request.reserved
        self.time += 1
        self.entered[row] = self.time
        self.count_on_fast_path += 1

    def leave(self, request: Request) -> None:
        """Take a request off the fast path, if it is on it, and bring it up to date."""
        row = self.numbers.get(request.id)
        if row is None or not self.end.item(row) or self.requests[row] is not request:
            return
        first = len(request.tokens) % self._logged_tokens
        count = self.length.item(row) - len(request.tokens)
        request.tokens.frombytes(self._token_log[row, first : first + count].tobytes())
        request.history = self.history.item(row)
        request.reserved = self._reserved.item(row)
        if self._new_blocks.item(row):
            self._write_back_blocks(request, self._logged_pages(row))
        self._stats.publish(request)

        self.length[row] = 0
        self.end[row] = 0
        self._new_blocks[row] = 0
        self._has_table[row] = False
        self.entered[row] = _NEVER
        self.count_on_fast_path -= 1

    def with_new_blocks(self) -> list[Request]:
        """The requests that have taken pages on the fast path, which no statistics show yet."""
        return list(self.requests[self._new_blocks > 0])

    def append(self, rows: Ints, tokens: NDArray[np.uint32]) -> None:
        """Log a token in each of these rows, all of which are shorter than their `end`."""
        lengths = self.length[rows]
        self._token_log[rows, lengths % self._logged_tokens] = tokens
        self.length[rows] = lengths + 1

    def reserve(self, rows: Ints) -> Reserved:
        """Grant a position to each of these rows that is on the fast path with one new token."""
        starts = self._reserved[rows]
        stops = self.length[rows]
        is_granted = stops - starts == 1
        need_a_block = (is_granted & (starts % self._tokens_per_block == 0)).nonzero()[0]
        if len(need_a_block):
            room = self.room()
            if len(need_a_block) > room:
                is_granted[need_a_block[room:]] = False
                need_a_block = need_a_block[:room]
            self.add_blocks(rows[need_a_block], starts[need_a_block] // self._tokens_per_block)
        others = (~is_granted).nonzero()[0]
        if len(others):
            stops[others] = starts[others]
        self._reserved[rows] = stops
        return Reserved(starts, stops, others.tolist())

    def append_and_reserve(self, rows: Ints, tokens: NDArray[np.uint32]) -> None:
        """Log tokens, given by step and row, for which the rows have their pages already."""
        positions = self.length[rows] + np.arange(len(tokens))[:, None]
        self._token_log[rows, positions % self._logged_tokens] = tokens
        self.length[rows] += len(tokens)
        self._reserved[rows] += len(tokens)

    def room(self) -> int:
        """Return how many more blocks the pools have pages for."""
        return min([group.pool.available for group in self._groups])

    def tables_of(self, rows: Ints) -> PhysicalBlocks:
        """Return the physical blocks by row, group and block, up to date for these rows."""
        for row in rows[~self._has_table[rows]].tolist():
            self._write_table(row)
        return self._tables

    def _write_table(self, row: int) -> None:
        table = self.requests[row].table
        pages = table.pages[:, : table.extent]
        if self._new_blocks.item(row):
            pages = np.hstack((pages, self._logged_pages(row).T))
        blocks = pages.shape[1]
        if blocks > self._tables.shape[2]:
            self._tables = np.pad(self._tables, [(0, 0), (0, 0), (0, blocks)])
        for group in self._groups:
            physical = group.pool.physical[pages[group.index]]
            np.maximum(physical, 0, out=self._tables[row, group.index, :blocks])
        self._has_table[row] = self.end.item(row) > 0

    def _write_back_blocks(self, request: Request, pages: Ints) -> None:
        first = request.table.extent
        request.table.extend(pages.T)
        one_in_each_group = [1] * len(self._groups)
        for block in range(first, request.table.extent):
            start = block * self._tokens_per_block
            self._stats.allocated(request, start, start + 1, one_in_each_group)

    def _logged_pages(self, row: int) -> Ints:
        """By block and group, the pages that the row has taken on the fast path."""
        first = self.requests[row].table.extent % self._logged_blocks
        return self._page_log[row, first : first + self._new_blocks.item(row)]

    def add_blocks(self, rows: Ints, blocks: Ints) -> None:
        """Give each row a page for this block. One eviction makes room for the whole batch."""
        self._new_blocks[rows] += 1
        fits_the_tables = not np.count_nonzero(blocks >= self._tables.shape[2])
        if not fits_the_tables:
            self._has_table[rows] = False
        for group in self._groups:
            pages = group.pool.allocate(len(rows))
            self._page_log[rows, blocks % self._logged_blocks, group.index] = pages
            if fits_the_tables:
                self._tables[rows, group.index, blocks] = group.pool.physical[pages]

    def _grow(self, count: int) -> None:
        first = len(self.requests)
        self._vacant += reversed(range(first, first + count))
        self.requests = _with_more_rows(self.requests, count)
        self._is_taken = _with_more_rows(self._is_taken, count)
        self.length = _with_more_rows(self.length, count)
        self.end = _with_more_rows(self.end, count)
        self.history = _with_more_rows(self.history, count)
        self._reserved = _with_more_rows(self._reserved, count)
        self.entered = _with_more_rows(self.entered, count)
        self._new_blocks = _with_more_rows(self._new_blocks, count)
        self._token_log = _with_more_rows(self._token_log, count)
        self._page_log = _with_more_rows(self._page_log, count)
        self._tables = _with_more_rows(self._tables, count)
        self._has_table = _with_more_rows(self._has_table, count)


def _with_more_rows(array: NDArray[Item], count: int) -> NDArray[Item]:
    zeros = np.zeros((count, *array.shape[1:]), array.dtype)
    return np.concatenate([array, zeros])
