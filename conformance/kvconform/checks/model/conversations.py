"""The records of turns, and which pages must be gone once a record is released."""

from collections import defaultdict
from typing import NamedTuple

from kvconform.checks.allowances import Allowance
from kvconform.checks.model.cache import CacheModel
from kvconform.checks.model.commits import snapshot_points
from kvconform.checks.model.ledger import Page
from kvconform.driver import events
from kvconform.driver.rules import blocks_for
from kvconform.driver.state import Seq

_Heard = events.Computed | events.ConversationClosed | events.Emptied


class Record(NamedTuple):
    seq: Seq
    listed: dict[Page, int]
    """With the index of each page's block."""
    perhaps: set[Page]
    """What it may list as well, so that an identical prompt hits."""


class ConversationModel:
    def __init__(self, cache: CacheModel) -> None:
        self._cache, self._settings = cache, cache.settings
        self._records: dict[str, list[Record]] = defaultdict(list)
        self._released: dict[str, list[Record]] = defaultdict(list)
        branches = (self._settings.snapshots or {}).get("enable_branch_snapshot")
        self._is_exact = self._settings.copies and not branches
        """Whether the manager's records are surely the model's."""

    def observe(self, event: _Heard) -> None:
        self._forget_evicted()
        match event:
            case events.Computed(seq) if seq.position >= seq.prompt_length:
                if (name := seq.request.conversation) and self._cache.turns.end_prefill(seq):
                    if length := self._committed(seq):
                        self._records[name].append(self._record(seq, length))
                    self._release_all_but(name, self._settings.max_turns or 0)
            case events.ConversationClosed(name):
                self._release_all_but(name, 0)
            case events.Emptied():
                self._records.clear()
                self._released.clear()

    def _forget_evicted(self) -> None:
        """An evicted page drops out of its records, and stays out if it is committed again."""
        evicted = self._cache.committed_anew
        if not evicted:
            return
        for record in self._live_records():
            for page in evicted & record.listed.keys():
                record.perhaps.add(page)
                del record.listed[page]
        self._cache.ledger.recorded -= evicted
        evicted.clear()

    def _live_records(self) -> list[Record]:
        return [record for records in self._records.values() for record in records]

    def _committed(self, seq: Seq) -> int:
        if (snapshots := self._settings.snapshots) is None:
            return seq.prompt_length
        points = snapshot_points(snapshots, self._settings.policy, seq.prompt_length)
        return max([seq.local_hit, *(point for point in points if point > (seq.hit or 0))])

    def _record(self, seq: Seq, length: int) -> Record:
        ledger, rules, size = self._cache.ledger, self._cache.rules, self._settings.block
        blocks = ledger.chain(seq.scope, seq.keys[:length])

        def pages(position: int) -> dict[Page, int]:
            return {
                Page(blocks[index], group): index
                for group, rule in enumerate(rules)
                if not rule.keeps_all and (position == length or not rule.is_state)
                for index in rule.blocks_read(position, size)
                if index >= blocks_for(rule.sinks, size)
            }

        # A manager makes no record of a turn whose pages are not all in the cache.
        needed = [*pages(length), *(p for p in ledger.pages(blocks) if rules[p.group].keeps_all)]
        older = set(needed).difference(self._cache.just_copied)
        is_whole = all(map(ledger.is_required, older)) and self._cache.has_room_for_copies()
        self._is_exact &= is_whole or not self._cache.budget.has_been_short
        return Record(seq, pages(length), set(pages(length - 1)))

    def _release_all_but(self, name: str, keep: int) -> None:
        self._is_exact &= self._cache.turns.is_certain
        records = self._records[name]
        count = max(0, len(records) - keep)
        due, self._records[name] = records[:count], records[count:]
        self._released[name] += due
        self._cache.ledger.recorded = {
            page for live in self._live_records() for page in live.listed
        }
        for record in due if self._is_exact else self._released[name]:
            self._release(record)

    def _release(self, record: Record) -> None:
        ledger, held = self._cache.ledger, self._cache.surely_held()
        for page in record.perhaps.union(record.listed):
            related = [Page(block, page.group) for block in page.block.siblings()]
            for other in related:
                # A longer page serves a shorter one's tokens, and only its own records keep it.
                is_longer = len(other.block.keys) >= len(page.block.keys)
                if not (is_longer and (other in held or other in ledger.recorded)):
                    ledger.must_hit.pop(other, None)
                elif other not in held and not self._is_exact:
                    ledger.excuse_alone(other, Allowance.INEXACT_RECORD)
        wanted = ledger.recorded.union(*(other.perhaps for other in self._live_records()))
        for page, index in record.listed.items() if self._is_exact else ():
            related = [Page(block, page.group) for block in page.block.siblings()]
            if wanted.isdisjoint(related) and not self._may_hold(record, page, index):
                ledger.may_hit.discard(page)
                ledger.freed.add(page)

    def _may_hold(self, record: Record, page: Page, index: int) -> bool:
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
