"""Every place where a fault reaches into kvref, and every use of one of its private names."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from kvconform.adapters.kvref import Manager
from kvconform.protocol import Setup
from kvref.cache import Growth
from kvref.group import Group
from kvref.matching import Match
from kvref.pages import Pages
from kvref.request import Request
from kvref.table import BlockTable

Method = TypeVar("Method", bound=Callable[..., Any])


def divert(method: Method, replacement: Method) -> Method:
    """Replace a bound method on its one instance, and return the original."""
    bound: Any = method
    setattr(bound.__self__, bound.__name__, replacement)
    return method


class Hooked(Manager):
    """The adapter's manager, with kvref's inner decisions as methods that a fault can override."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.setup, self.block = setup, setup.tokens_per_block
        self.groups, self.policy = self.backend.groups, self.backend.policy
        self.states = [group for group in self.groups if group.kind.folds]
        self.windows = [g for g in self.groups if g.stale(2**30) and not g.kind.folds]
        self._lifecycle = lifecycle = self.backend._requests
        self.live, self.stats = lifecycle.live, lifecycle.stats
        self.conversations, self._cache = lifecycle.conversations, lifecycle.cache
        self._grant = divert(lifecycle.grant, self.grant)
        self._advance = divert(lifecycle.advance, self.advance)
        self._look_up = divert(self._cache.look_up, self.look_up)
        self._allocate = divert(self._cache.allocate, self.allocate)
        self._commit = divert(self._cache.commit, self.commit)
        self._take_over = divert(self._cache._take_over, self.take_over)
        self._commit_end = divert(self.policy.commit_end, self.commit_end)

    def grant(self, request: Request, count: int) -> range | None:
        return self._grant(request, count)

    def advance(self, request: Request, history: int) -> None:
        self._advance(request, history)

    def look_up(self, request: Request) -> int:
        return self._look_up(request)

    def allocate(self, request: Request, length: int, wanted: Sequence[Pages]) -> Growth | None:
        return self._allocate(request, length, wanted)

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        self._commit(request, end, copy_tail=copy_tail)

    def take_over(self, request: Request, block: int) -> None:
        self._take_over(request, block)

    def commit_end(self, request: Request, *, closing: bool) -> int:
        return self._commit_end(request, closing=closing)

    def look_up_again(self, request: Request) -> None:
        request.table.truncate(0)
        self._lifecycle._look_up(request)

    def indexed(self, request: Request, length: int) -> Pages:
        """By group, what the index has for the whole blocks of the first `length` tokens."""
        path = self._cache._tree.path(request.scope, request.key(length))
        runs = [node.pages[:, :matched] for node, matched in path]
        return np.concatenate([np.empty((len(self.groups), 0), np.int32), *runs], axis=1)

    def committed_pages(self, request: Request) -> Pages:
        """By group, what the index has for the tokens that the request has committed."""
        return self._cache._stored(request).table

    def unindex(self, group: Group, pages: Pages) -> None:
        if len(cached := pages[group.pool.cached[pages]]):
            self._cache._tree.remove(group, cached)

    def start_from(self, request: Request, length: int, table: Pages) -> None:
        """Replace the request's hit by one of this length, on these pages."""
        request.table.truncate(0)
        request.table = BlockTable(self.groups, Match(length, table), request.priority)
        request.committed = request.history = request.reserved = length
        request.borrowed = None
