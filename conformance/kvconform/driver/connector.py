"""The suite's scripted connector: the hooks, and all that the manager has said through them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

import numpy as np
from numpy.typing import NDArray

from kvconform.driver.errors import Violation
from kvconform.protocol import Finished, Request, Tables, TableUpdate


class KnownTables:
    """A request's block tables, as far as the connector has been told."""

    def __init__(self, tables: Tables = ()) -> None:
        self._rows = defaultdict(list, enumerate(map(list, tables)))
        self.news_from = dict.fromkeys(self._rows, 0)
        """By group, the first block that has changed since the last step."""

    def update(self, group: int, first: int, pages: Sequence[int]) -> None:
        row = self._rows[group]
        row[first:] = [-1] * (first - len(row)) + list(pages)
        self.news_from[group] = min(first, self.news_from.get(group, first))

    def pages(self, group: int, blocks: NDArray[np.int64]) -> NDArray[np.int64]:
        row = np.array([*self._rows[group], -1])
        return row[np.minimum(blocks, len(row) - 1)]

    def mismatch(self, request: str, group: int, block: int, expected: str) -> Violation:
        row = self._rows[group]
        return Violation(
            "CONN-3",
            f"the connector's copy of {request}'s table is not the manager's",
            request=request,
            position=f"block {block} (group {group})",
            expected=expected,
            found=f"page {row[block]}" if block < len(row) else f"only {len(row)} blocks",
        )


@dataclass
class _Unheard:
    """The transfers that have ended on one rank, and that the rank has yet to report."""

    saved: set[str] = field(default_factory=set)
    loaded: set[str] = field(default_factory=set)
    failed: dict[str, list[int]] = field(default_factory=dict)


class ScriptedConnector:
    def __init__(self, ranks: int = 1, timeout: int | None = None) -> None:
        self._timeout = timeout
        self.now = 0
        """The suite's clock, in seconds."""

        # The script, by request id.
        self.offers: dict[str, int] = {}
        """How many of the request's leading tokens the store has."""
        self.next_load: dict[str, str] = {}
        """Whether the request's load is `synchronous`, `asynchronous` or `failing`."""
        self.saving: set[str] = set()
        """The requests that are to be saved when they end."""

        # What the manager has said.
        self.tokens_per_block: int | None = None
        self.questions: dict[str, tuple[Request, int]] = {}
        """The arguments of the last `get_num_new_matched_tokens` for each request."""
        self.unfinished: set[str] = set()
        """The requests that the manager has asked about, and whose end it has not reported."""
        self.tables: dict[str, KnownTables] = defaultdict(KnownTables)
        self.loads: dict[str, range] = {}
        """The asynchronous loads that are under way."""
        self.saves: dict[str, KnownTables] = {}
        self.cancelled: dict[str, int | None] = {}
        """The requests that were cancelled since the driver last looked, each with the age of its
        transfer, or `None` if that had not begun."""

        self._asked_at: dict[str, int] = {}
        self._begun_at: dict[str, int] = {}
        self.expired: set[str] = set()
        """The requests whose asynchronous load began after its lease had run out."""

        self.ended_on: dict[tuple[str, str], int] = {}
        """The rank on which a `load` or a `save` of a request has ended ahead of the others."""
        self.spoiled: dict[str, list[int]] = {}
        """The pages in which a load has left garbage, until every rank has reported its end."""
        self._unheard = [_Unheard() for _ in range(ranks)]

    @property
    def failed(self) -> list[str]:
        """The requests that have to begin again once the next step is reported."""
        return [request for request in self.spoiled if request not in self.loads]

    def offered(self, request: str) -> range:
        """The positions that the connector offered to load when last asked about this request."""
        if request not in self.questions:
            return range(0)
        asked, local = self.questions[request]
        return range(local, min(self.offers.get(request, 0), len(asked.tokens) - 1))

    def is_busy_with(self, request: str) -> bool:
        """Whether a transfer is under way, as far as the manager can know."""
        is_unheard = any(request in {*r.saved, *r.loaded, *r.failed} for r in self._unheard)
        return is_unheard or request in self.loads or request in self.saves

    def has_lease(self, request: str) -> bool:
        """Whether the store still has what it last offered to the request."""
        return self._timeout is None or self.now - self._asked_at[request] <= self._timeout

    def overdue(self) -> list[str]:
        """The requests whose transfer has been under way for longer than the timeout."""
        limit = inf if self._timeout is None else self._timeout
        return [name for name in (*self.loads, *self.saves) if self._age(name) > limit]

    def _age(self, request: str) -> int:
        return self.now - self._begun_at[request]

    def end(self, transfer: str, request: str, rank: int | None) -> None:
        """End a `load` or a `save` on one rank, or with `None` on all the remaining ranks."""
        ahead = self.ended_on.pop((transfer, request), None)
        ranks = [r for r in range(len(self._unheard)) if r != ahead] if rank is None else [rank]
        if rank is not None:
            self.ended_on[transfer, request] = rank
        for report in (self._unheard[r] for r in ranks):
            if transfer == "save":
                report.saved.add(request)
            elif request not in report.failed:
                report.loaded.add(request)

    def fail(self, request: str, pages: list[int], rank: int | None = None) -> None:
        """Mark a load as failed, before `end` is called for it.

        By default it fails on the last rank on which it is still under way.
        """
        ahead = self.ended_on.get(("load", request))
        last = max(r for r in range(len(self._unheard)) if r != ahead)
        report = self._unheard[last if rank is None else rank]
        self.spoiled[request] = report.failed[request] = pages
        self.offers.pop(request, None)

    def register_kv_caches(self, tokens_per_block: int) -> None:
        self.tokens_per_block = tokens_per_block

    def get_num_new_matched_tokens(self, request: Request, num_computed: int) -> tuple[int, bool]:
        self.questions[request.id] = request, num_computed
        self._asked_at[request.id] = self.now
        self.unfinished.add(request.id)
        count = len(self.offered(request.id))
        return count, count > 0 and self.next_load.get(request.id) == "asynchronous"

    def update_state_after_alloc(self, request: str, tables: Tables) -> None:
        self.tables[request] = KnownTables(tables)
        if self.next_load.get(request) == "asynchronous" and request in self.questions:
            del self.next_load[request]
            if span := self.offered(request):
                self.loads[request] = span
                self._begun_at[request] = self.now
                self.expired.discard(request)
                if not self.has_lease(request):
                    self.expired.add(request)

    def build_connector_meta(self, updates: Sequence[TableUpdate]) -> None:
        for update in updates:
            self.tables[update.request].update(update.group, update.first_block, update.pages)

    def request_finished(self, request: str, tables: Tables) -> bool:
        self.unfinished.discard(request)
        if request in self.saving:
            self.saving.remove(request)
            self.saves[request] = KnownTables(tables)
            self._begun_at[request] = self.now
        return request in self.saves

    def get_finished(self, rank: int = 0) -> Finished:
        report, self._unheard[rank] = self._unheard[rank], _Unheard()
        if rank == len(self._unheard) - 1:
            self.spoiled = {name: row for name, row in self.spoiled.items() if name in self.loads}
        return Finished(**vars(report))

    def cancel(self, request: str) -> None:
        is_under_way = request in self.loads or request in self.saves
        self.cancelled[request] = self._age(request) if is_under_way else None
        for by_request in self.offers, self.questions, self.loads, self.saves, self.spoiled:
            by_request.pop(request, None)
        for transfer in "load", "save":
            self.ended_on.pop((transfer, request), None)
        for report in self._unheard:
            report.saved.discard(request)
            report.loaded.discard(request)
            report.failed.pop(request, None)
