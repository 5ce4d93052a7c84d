"""The live requests, each in a row of arrays, so that a decode step needs no loop over them."""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvref.errors import UnknownRequestError
from kvref.group import Group, blocks_for
from kvref.request import Request, RequestId
from kvref.stats import StatsBook

Ints = NDArray[np.int64]
_LOGGED_TOKENS = 1024


class RowNumbers(dict[RequestId, int]):
    def __missing__(self, name: RequestId) -> int:
        raise UnknownRequestError(f"request {name!r} is not live")


class LiveRequests(MutableMapping[RequestId, Request]):
    """While a request only decodes it is on the *fast path*: its row has its counts, and logs its
    new tokens and pages. Asking for the request writes those back, and takes it off."""

    def __init__(self, groups: Sequence[Group], stats: StatsBook) -> None:
        self._groups, self._stats, self._size = groups, stats, groups[0].tokens_per_block
        self._span = blocks_for(_LOGGED_TOKENS, self._size) * self._size
        self.rows = RowNumbers()
        self._vacant: list[int] = []
        self.requests: NDArray[Any] = np.empty(0, object)
        self.length, self.history, self.reserved, self.end = np.empty((4, 0), np.int64)
        """`end` is the length up to which a row stays on the fast path, or 0 if it is not on it."""
        self.new_blocks, self.departures = np.empty((2, 0), np.int64)
        self._tokens = np.empty((0, self._span), np.uint32)
        self._pages = np.empty((0, self._span // self._size, len(groups)), np.int64)
        self.tables = np.empty((0, len(groups), 0), np.int32)
        self.is_live, self.has_table = np.empty((2, 0), np.bool_)
        """Only the fast path keeps a row of `tables` up to date."""
        self._add_rows(4)

    def __getitem__(self, name: RequestId) -> Request:
        return self.leave(self.requests[self.rows[name]])

    def __setitem__(self, name: RequestId, request: Request) -> None:
        if not self._vacant:
            self._add_rows(len(self.requests))
        request.row = self.rows[name] = self._vacant.pop()
        self.requests[request.row], self.is_live[request.row] = request, True

    def __delitem__(self, name: RequestId) -> None:
        self._vacant.append(row := self[name].row)
        self.requests[row], self.is_live[row] = None, False
        del self.rows[name]

    def __iter__(self) -> Iterator[RequestId]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def enter(self, request: Request, end: int) -> None:
        """Put it on the fast path, for as long as its logs have room."""
        row, reserved = request.row, request.reserved
        self.end[row] = min(end, reserved - reserved % self._span + self._span)
        self.length[row] = len(request.tokens)
        self.history[row], self.reserved[row] = request.history, reserved

    def leave(self, request: Request) -> Request:
        if self.end[row := request.row] and self.requests[row] is request:
            tokens = self._tokens[row, len(request.tokens) % self._span :]
            request.tokens.frombytes(tokens[: self.length[row] - len(request.tokens)].tobytes())
            request.history, request.reserved = self.history.item(row), self.reserved.item(row)
            for column in self._logged_blocks(request):
                start = request.table.extent * self._size
                request.table.append(column)
                self._stats.allocated(request, start, start + 1, [1] * len(self._groups))
            self._stats.publish(request)
            self.end[row] = self.new_blocks[row] = self.has_table[row] = 0
            self.departures[row] += 1
        return request

    def append(self, rows: Ints, tokens: NDArray[np.uint32]) -> None:
        """All of these rows are short of their `end`."""
        lengths = self.length[rows]
        self._tokens[rows, lengths % self._span] = tokens
        self.length[rows] = lengths + 1

    def reserve(self, rows: Ints) -> tuple[Ints, Ints]:
        """Grant each its one new token, if the fast path can. Returns the starts and the stops."""
        starts, ends = self.reserved[rows], self.end[rows]
        if not np.count_nonzero(ends):
            return starts, starts.copy()
        is_granted = (self.length[rows] - starts == 1) & (starts < ends)
        if len(full := (is_granted & (starts % self._size == 0)).nonzero()[0]):
            room = min(group.pool.available for group in self._groups)
            is_granted[full[room:]] = False
            self._add_blocks(rows[full[:room]], starts[full[:room]] // self._size)
        self.reserved[rows] = stops = starts + is_granted
        return starts, stops

    def write_table(self, request: Request) -> None:
        row, pages = request.row, request.table.pages[:, : request.table.extent]
        if self.new_blocks[row]:
            pages = np.hstack((pages, self._logged_blocks(request).T))
        if (blocks := pages.shape[1]) > self.tables.shape[2]:
            self.tables = np.pad(self.tables, [(0, 0), (0, 0), (0, blocks)])
        for index, group in enumerate(self._groups):
            np.maximum(group.pool.physical[pages[index]], 0, out=self.tables[row, index, :blocks])
        self.has_table[row] = self.end[row] > 0

    def _logged_blocks(self, request: Request) -> Ints:
        first = request.table.extent % self._pages.shape[1]
        return self._pages[request.row, first : first + self.new_blocks[request.row]]

    def _add_blocks(self, rows: Ints, blocks: Ints) -> None:
        """Evicting for a whole batch costs little more than for one of its requests."""
        self.new_blocks[rows] += 1
        if is_too_narrow := np.count_nonzero(blocks >= self.tables.shape[2]):
            self.has_table[rows] = False
        for group in self._groups:
            pages = group.pool.allocate(len(rows))
            self._pages[rows, blocks % self._pages.shape[1], group.index] = pages
            if not is_too_narrow:
                self.tables[rows, group.index, blocks] = group.pool.physical[pages]

    def _add_rows(self, count: int) -> None:
        self._vacant += reversed(range(len(self.requests), len(self.requests) + count))
        for name, old in [*vars(self).items()]:
            if isinstance(old, np.ndarray):
                setattr(self, name, np.pad(old, [(0, count), *[(0, 0)] * (old.ndim - 1)]))
