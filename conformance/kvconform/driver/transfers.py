"""The connector's worker. It moves fingerprints by the tables that the connector was told."""

from collections.abc import Sequence

import numpy as np

from kvconform.driver.connector import KnownTables
from kvconform.driver.events import Addressed
from kvconform.driver.forward import Forward
from kvconform.driver.rules import blocks_for
from kvconform.driver.state import Access, Grants, Seq, State


class Transfers:
    def __init__(self, state: State, forward: Forward) -> None:
        self._state, self._connector, self._forward = state, state.connector, forward
        self._due: dict[Seq, range] = {}
        """The synchronous loads that come with each request's first step."""
        self._landed: set[Seq] = set()
        """The requests whose asynchronous load has written its data, until their first grant."""
        self._outdated: set[Seq] = set()
        """The requests whose load brings the KV of earlier weights."""
        self._expired: set[Seq] = set()
        """The requests whose synchronous load was granted after its lease had run out."""

    def outdate(self) -> None:
        """The weights have changed: withdraw all offers, and mark the loads that are under way."""
        self._connector.offers.clear()
        self._due.clear()
        self._outdated |= {s for s in self._state.live.values() if s.name in self._connector.loads}

    def forget(self, seqs: Sequence[Seq]) -> None:
        """Forget the loads of these requests, which have been cancelled."""
        for seq in seqs:
            self._due.pop(seq, None)
            self._landed.discard(seq)

    def involve(self, seq: Seq) -> bool:
        """Whether the request is in a transfer, or waits for its first grant after a load."""
        return seq in self._landed or self._connector.is_busy_with(seq.name)

    def pages_being_loaded(self) -> set[tuple[int, int]]:
        """By pool and number, the pages to which an asynchronous load may still write."""
        size = self._state.block
        pages: set[tuple[int, int]] = set()
        for name, span in self._connector.loads.items():
            blocks = np.arange(span.start // size, blocks_for(span.stop, size))
            for index, group in enumerate(self._state.layout.groups):
                numbers = self._connector.tables[name].pages(index, blocks).tolist()
                pages.update((group.pool, number) for number in numbers)
        return pages

    def first_grant(self, seq: Seq) -> None:
        if (offered := self._connector.offered(seq.name)) and seq not in self._landed:
            self._due[seq] = offered
            if self._connector.has_lease(seq.name):
                self._expired.discard(seq)
            else:
                self._expired.add(seq)
        self._connector.questions.pop(seq.name, None)
        self._landed.discard(seq)

    def before_step(self, granted: Grants) -> list[Seq]:
        """Make the synchronous loads. Returns the requests that a failed one spoils."""
        spoiled: list[Access] = []
        for seq, span in granted.items():
            self._emit_addressed(seq, span)
            if seq in self._due and self._connector.next_load.pop(seq.name, "") == "failing":
                spoiled += self.fail(seq, self._due.pop(seq))
            self.load_if_due(seq)
        return self._spread(spoiled, granted)

    def built_on(self, pages: list[int], granted: Grants) -> list[Seq]:
        """Returns the requests that are spoiled as the backend's own load of these pages failed."""
        state = self._state
        reads = (
            self._forward.access(seq, 0, span)
            for seq, step in granted.items()
            for span in state.rules[0].reads(step.start)
        )
        spoiled = (read.only(np.isin(read.slots // state.page_widths[0], pages)) for read in reads)
        return self._spread([access for access in spoiled if len(access.slots)], granted)

    def load_if_due(self, seq: Seq) -> None:
        if loaded := self._due.pop(seq, None):
            self._write(seq, loaded, garbage=seq in self._expired)

    def land(self, seq: Seq, *, again: bool) -> None:
        """An asynchronous load writes its data. The manager does not know yet."""
        if (again or seq not in self._landed) and seq.name not in self._connector.spoiled:
            is_garbage = seq in self._outdated or seq.name in self._connector.expired
            self._write(seq, self._connector.loads[seq.name], garbage=is_garbage)
        self._landed.add(seq)

    def fail(self, seq: Seq, loaded: range, rank: int | None = None) -> list[Access]:
        """Fail a load: its last block gets garbage, and the store forgets the request's tokens."""
        self._write(seq, loaded)
        last_block = (loaded.stop - 1) // self._state.block * self._state.block
        spoiled = self._write(seq, range(max(loaded.start, last_block), loaded.stop), garbage=True)
        pages = {int(slot) // self._state.page_widths[0] for a in spoiled for slot in a.slots}
        self._connector.fail(seq.name, sorted(pages), rank)
        self._landed.discard(seq)
        return spoiled

    def read_for_save(self, seq: Seq) -> None:
        tables = self._connector.saves[seq.name]
        for group, rule in enumerate(self._state.rules):
            spans, size = rule.reads(seq.position), self._state.block
            if not (rule.keeps_all or rule.is_state or self._state.layout.groups[group].ring):
                # A connector saves whatever its table names, though it has left the window.
                computed = np.arange(blocks_for(seq.hit or 0, size), seq.position // size)
                named = computed[tables.pages(group, computed) >= 0].tolist()
                spans += [range(block * size, (block + 1) * size) for block in named]
            accesses = [self._access(tables, seq, group, span) for span in spans]
            self._forward.read(group, accesses, is_save=True)

    def _write(self, seq: Seq, loaded: range, *, garbage: bool = False) -> list[Access]:
        """Write the blocks of these tokens that the request reads. Returns those of group 0."""
        tables, size, written = self._connector.tables[seq.name], self._state.block, []
        for group, rule in enumerate(self._state.rules):
            spans = (
                rule.writes(range(max(n * size, loaded.start), min((n + 1) * size, loaded.stop)))
                for n in sorted(rule.blocks_read(loaded.stop, size))
            )
            written.append([self._access(tables, seq, group, span) for span in spans if span])
            self._forward.write(group, written[-1], "the connector", garbage=garbage)
        return written[0]

    def _spread(self, spoiled: list[Access], granted: Grants) -> list[Seq]:
        """Write garbage for each request whose step reads garbage, and return those requests.

        This repeats, as a request's window may hold only what another computes in the same step.
        """
        tainted: list[Seq] = []
        while readers := [
            seq for seq in granted if seq not in tainted and self._reads(seq, granted[seq], spoiled)
        ]:
            tainted += readers
            spoiled = []
            for seq in readers:
                for group in range(len(self._state.rules)):
                    written = self._forward.plan(seq, group, granted[seq]).written
                    self._forward.write(group, written, f"{seq}, after a failed load", garbage=True)
                    spoiled += written if group == 0 else []
        return tainted

    def _reads(self, seq: Seq, step: range, spoiled: list[Access]) -> bool:
        return any(
            bad.seq is seq or np.isin(self._forward.access(seq, 0, span).slots, bad.slots).any()
            for bad in spoiled
            for span in self._state.rules[0].reads(step.start)
        )

    def _emit_addressed(self, seq: Seq, step: range) -> None:
        news_from = self._connector.tables[seq.name].news_from
        for group, rule in enumerate(self._state.rules):
            first = news_from.pop(group, step.start) * self._state.block
            read = (range(max(span.start, first), span.stop) for span in rule.reads(step.start))
            for span in filter(None, (*read, rule.writes(step))):
                self._state.emit(Addressed(group, self._forward.access(seq, group, span)))

    def _access(self, tables: KnownTables, seq: Seq, group: int, span: range) -> Access:
        state = self._state
        pool = state.layout.pools[state.layout.groups[group].pool]
        blocks, offsets = np.divmod(np.arange(span.start, span.stop), state.block)
        pages, width = tables.pages(group, blocks), pool.slots_per_page
        unknown = (pages < 0) | (pages >= pool.pages + pool.reserved)
        if unknown.any():
            raise tables.mismatch(seq.name, group, blocks[unknown.argmax()], "a page of the pool")
        slots = pages * width + offsets * width // state.block
        return self._forward.access(seq, group, span, slots)
