"""Hooks that only a fault or two needs, into kvref's connector link, event log and cache."""

from functools import partial
from math import inf

import numpy as np
from numpy.typing import NDArray

from kvconform.faults.hooks import Hooked, divert
from kvconform.protocol import Setup
from kvref.connectors import RequestInfo
from kvref.disk_copies import PoolWithDiskCopies
from kvref.group import Group
from kvref.node import Key, Node
from kvref.pages import NO_PAGE, PagePool, Pages, Tier
from kvref.request import Request
from kvref.retention import Expiries


class Linked(Hooked):
    """Can override how a connector is told of a request's end, and asked about its transfers."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self.link:
            self._report_end = divert(self.link.finish, self.report_end)
            self._poll = divert(self.link.poll, self.poll)

    def report_end(self, request: Request) -> None:
        self._report_end(request)

    def poll(self) -> list[Request]:
        return self._poll()

    def let_loads_begin_freely(self) -> None:
        """Let a load begin even if it could deadlock with others for want of pages."""
        divert(self._lifecycle._would_starve, lambda loader: False)

    def trust_loads_under_way(self) -> None:
        """Forget which of the loads under way have failed or are outdated."""
        if self.link:
            self.link._spoiled.clear()

    def has_reported_table(self, request: Request) -> bool:
        return self.link is not None and request in self.link._allocated


class Asking(Hooked):
    """Can override what the connector is asked about a request."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self.link:
            self._ask = divert(self.link._scheduler.get_num_new_matched_tokens, self.ask)

    def ask(self, request: RequestInfo, num_computed_tokens: int) -> tuple[int, bool]:
        return self._ask(request, num_computed_tokens)


class Announcing(Hooked):
    """Can override which of the pages that leave the index are announced as removed."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self.event_log:
            self._cache._tree._placement._on_remove = self.announce_removal

    def announce_removal(self, group: Group, pages: Pages) -> None:
        if self.event_log and len(pages):
            self.event_log.removed(group, pages)


class Releasing(Hooked):
    """Can override how a request's pages go back, once it has ended and no transfer holds them."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._give_back = divert(self._cache.release, self.give_back)

    def give_back(self, request: Request) -> None:
        self._give_back(request)


class Superseding(Hooked):
    """Can override whether a new block replaces the cached partial ones that it begins with."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._tree = self._cache._tree
        self._serves_prefixes = self._tree._serves_prefixes
        self._drop_tails = divert(self._tree._drop_tails_served_by, self._drop_superseded)

    def supersedes(self, pages: Pages) -> bool:
        """Whether a new block with these pages, one for each group, replaces the partial ones."""
        return self._serves_prefixes(pages)

    def _drop_superseded(self, node: Node, block: Key, pages: Pages) -> None:
        # The tree asks the same question elsewhere, and must get its own answer there.
        divert(self._serves_prefixes, self.supersedes)
        self._drop_tails(node, block, pages)
        divert(self._serves_prefixes, self._serves_prefixes)


class Timing(Hooked):
    """Can override when a request's deadline begins, and whether it still counts."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self.link:
            self._start = divert(self.link._deadlines.start, self.start_deadline)
            self._is_waiting = divert(self.link._is_waiting, self.can_be_overdue)

    def start_deadline(self, request: Request) -> None:
        self._start(request)

    def can_be_overdue(self, request: Request) -> bool:
        return self._is_waiting(request)


class Copying(Hooked):
    """Can override what becomes of the copies that pages have on disk."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        pools = [group.pool for group in self.groups]
        self.copying_pools = [pool for pool in pools if isinstance(pool, PoolWithDiskCopies)]

    def keep_copies_of_withdrawn_pages(self) -> None:
        for pool in self.copying_pools:
            divert(pool.withdraw, partial(PagePool.withdraw, pool))

    def trust_copies_of_suspended_pages(self) -> None:
        for pool in self.copying_pools:
            divert(pool._trade_places, partial(self._trade_with_copies, pool))

    def skip_writing_through(self) -> None:
        for pool in self.copying_pools:
            divert(pool._write_through, partial(self._note_copies, pool))

    @staticmethod
    def _trade_with_copies(pool: PoolWithDiskCopies, pages: Pages, tier: Tier) -> Pages:
        if tier is not pool.tiers[-1] or NO_PAGE in pool._spares[pages]:
            return PoolWithDiskCopies._trade_places(pool, pages, tier)
        spares = pool._take_spares(pages)
        pool._swap(pages, spares)
        return spares

    @staticmethod
    def _note_copies(pool: PoolWithDiskCopies, pages: Pages) -> None:
        planned = len(pool._copies)
        PoolWithDiskCopies._write_through(pool, pages)
        del pool._copies[planned:]


class Expiring(Hooked):
    """Can override when priorities run out."""

    def forget_durations(self, group: Group, pages: Pages) -> None:
        if group.pool._expiries:
            group.pool._expiries.forget(pages)

    def keep_durations_of_reused_pages(self) -> None:
        for group in self.groups:
            expiries = group.pool._expiries = Expiries(group.pool.total)
            divert(expiries.note, partial(self._note_only_durations, expiries))
            divert(group.pool._hand_out, partial(self._hand_out, group.pool))

    @staticmethod
    def _note_only_durations(
        expiries: Expiries, pages: Pages, held: NDArray[np.uint8], priority: int, end: float
    ) -> None:
        if end < inf:
            Expiries.note(expiries, pages, held, priority, end)

    @staticmethod
    def _hand_out(pool: PagePool, pages: Pages) -> None:
        pool.locks[pages] = 1
        pool.priorities[pages] = 0
