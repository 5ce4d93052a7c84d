"""Which window and state pages a conversation retains, and which must be gone.

Each turn leaves a record of the pages that are needed to resume after it. When a record is
released, its pages are freed, unless another record retains them or a request holds them.
"""

from collections import defaultdict
from typing import NamedTuple

from kvconform.checks.allowances import Allowance
from kvconform.checks.model.cache import CacheModel
from kvconform.checks.model.commits import snapshot_points
from kvconform.checks.model.ledger import Page
from kvconform.driver import events
from kvconform.driver.rules import blocks_for
from kvconform.driver.state import Seq
from kvconform.protocol import Scope

_Heard = events.Computed | events.ConversationClosed | events.Emptied


class Record(NamedTuple):
    seq: Seq
    length: int
    retained: dict[Page, int]
    """The pages that the record retains, each with its block's index."""
    optional: set[Page]
    """The pages for resuming one token earlier, as an identical prompt does. It may retain them."""


def _extends(new: Record, old: Record) -> bool:
    is_prefix = old.seq.keys[: old.length] == new.seq.keys[: old.length]
    return is_prefix and old.length <= new.length and old.seq.scope == new.seq.scope


def _is_among(record: Record, records: list[Record]) -> bool:
    return any(record is other for other in records)


def _similar_pages(page: Page) -> list[Page]:
    return [Page(block, page.group) for block in page.block.similar_siblings()]


class ConversationModel:
    def __init__(self, cache: CacheModel) -> None:
        self._cache, self._settings = cache, cache.settings
        self._records: dict[str, list[Record]] = defaultdict(list)
        self._released: dict[str, list[Record]] = defaultdict(list)
        self._scopes: dict[str, Scope] = {}
        self._is_exact = self._settings.copies and not self._settings.branch_snapshots
        """Whether the manager's records are surely the model's."""

    def observe(self, event: _Heard) -> None:
        self._forget_evicted()
        match event:
            case events.Computed(seq) if seq.position >= seq.prompt_length:
                name = seq.request.conversation
                if name and self._cache.turns.end_prefill(seq):
                    self._end_turn(name, seq)
            case events.ConversationClosed(name):
                self._release_records(name, self._records[name])
            case events.Emptied():
                self._records.clear()
                self._released.clear()

    def _end_turn(self, name: str, seq: Seq) -> None:
        """Make the turn's record, and release those that it displaces."""
        # The model has one list of records for an id, and a manager may have one for each scope.
        self._is_exact &= self._scopes.setdefault(name, seq.scope) == seq.scope
        self._is_exact &= self._cache.turns.is_certain
        records, extended = self._records[name], []
        if length := self._committed(seq):
            new = self._record(seq, length)
            if self._settings.drops_extended_turns:
                extended = [record for record in records if _extends(new, record)]
            records.append(new)
        if not self._is_exact:
            # A manager that has not tracked this turn still counts the records that it extends.
            for record in extended:
                self._stop_retaining(name, record)
            extended = []
        others = [record for record in self._records[name] if not _is_among(record, extended)]
        surplus = max(0, len(others) - (self._settings.max_turns or 0))
        self._release_records(name, extended + others[:surplus])

    def _stop_retaining(self, name: str, record: Record) -> None:
        """The record keeps its place, and its pages may be freed from now on."""
        self._released[name].append(record._replace(retained=dict(record.retained)))
        record.optional.update(record.retained)
        record.retained.clear()

    def _forget_evicted(self) -> None:
        """An evicted page drops out of its records, and stays out if it is committed again."""
        evicted = self._cache.entry.committed_anew
        if not evicted:
            return
        for record in self._live_records():
            for page in evicted & record.retained.keys():
                record.optional.add(page)
                del record.retained[page]
        self._cache.ledger.retained -= evicted
        evicted.clear()

    def _live_records(self) -> list[Record]:
        return [record for records in self._records.values() for record in records]

    def _committed(self, seq: Seq) -> int:
        """The length at which the turn's record lets the next turn resume."""
        if (snapshots := self._settings.snapshots) is None:
            return seq.prompt_length
        end = seq.prompt_length - self._settings.lookahead
        points = snapshot_points(snapshots, self._settings.policy, end)
        return max([seq.local_hit, *(point for point in points if point > (seq.hit or 0))])

    def _record(self, seq: Seq, length: int) -> Record:
        ledger, rules, size = self._cache.ledger, self._cache.rules, self._settings.block
        blocks = ledger.chain(seq.scope, seq.keys[:length])

        def pages(position: int) -> dict[Page, int]:
            """The window and state pages for resuming at a position. Sinks are never freed."""
            found = {}
            for group, rule in enumerate(rules):
                if rule.keeps_all or (rule.is_state and position != length):
                    continue
                for index in rule.blocks_read(position, size):
                    if index >= blocks_for(rule.sinks, size):
                        found[Page(blocks[index], group)] = index
            return found

        # A manager makes no record of a turn whose pages are not all in the cache.
        needed = [*pages(length), *(p for p in ledger.pages(blocks) if rules[p.group].keeps_all)]
        older = set(needed).difference(self._cache.entry.just_copied)
        is_whole = all(map(ledger.is_required, older)) and self._cache.has_room_for_copies()
        self._is_exact &= is_whole or not self._cache.budget.has_been_short
        return Record(seq, length, pages(length), set(pages(length - 1)))

    def _release_records(self, name: str, due: list[Record]) -> None:
        self._is_exact &= self._cache.turns.is_certain
        self._records[name] = [r for r in self._records[name] if not _is_among(r, due)]
        self._released[name] += due
        self._cache.ledger.retained = {
            page for live in self._live_records() for page in live.retained
        }
        # If the manager's records may differ from ours, it may only now release an earlier one.
        for record in due if self._is_exact else self._released[name]:
            self._release(record)

    def _release(self, record: Record) -> None:
        self._stop_requiring(record)
        if self._is_exact:
            self._forbid_hits(record)

    def _stop_requiring(self, record: Record) -> None:
        """Stop requiring the record's pages, and those of similar siblings that may share them."""
        ledger, held = self._cache.ledger, self._cache.surely_held()
        for page in record.optional.union(record.retained):
            for other in _similar_pages(page):
                # A shorter sibling may live in the freed page, whoever holds or retains it.
                has_own_page = len(other.block.keys) >= len(page.block.keys)
                if has_own_page and other in held:
                    continue
                if not (has_own_page and other in ledger.retained):
                    ledger.must_hit.pop(other, None)
                elif not self._is_exact:
                    ledger.excuse_alone(other, Allowance.INEXACT_RECORD)

    def _forbid_hits(self, record: Record) -> None:
        ledger = self._cache.ledger
        wanted = ledger.retained.union(*(other.optional for other in self._live_records()))
        for page, index in record.retained.items():
            if wanted.isdisjoint(_similar_pages(page)) and not self._may_hold(record, page, index):
                ledger.may_hit.discard(page)
                ledger.freed.add(page)

    def _may_hold(self, record: Record, page: Page, index: int) -> bool:
        """Whether a request may still hold this page of the record, which is at block `index`."""
        rule, size = self._cache.rules[page.group], self._settings.block
        into_block = record.seq.keys[: index * size + 1]
        state = self._cache.state
        unseen = [seq for seq in state.live.values() if seq.is_looked_up_unseen and seq.hit is None]
        sheds = self._settings.traits.sheds_windows or rule.is_state
        return any(
            seq.keys[: len(into_block)] == into_block
            and seq.scope == record.seq.scope
            and (seq in unseen or not sheds or index in rule.blocks_read(seq.position, size))
            for seq in (*self._cache.live, *state.leaving.values(), *unseen)
        )
