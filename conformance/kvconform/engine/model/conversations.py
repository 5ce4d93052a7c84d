"""Turns and their records, and which pages must be gone once a record is released."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from kvconform.engine.errors import Violation
from kvconform.engine.model.cache import CacheModel
from kvconform.engine.model.commits import snapshot_points
from kvconform.engine.model.ledger import Page
from kvconform.engine.rules import blocks_for
from kvconform.engine.sequence import Seq
from kvconform.protocol import Notice


class Record(NamedTuple):
    seq: Seq
    listed: dict[Page, int]
    """With the index of each page's block."""
    perhaps: set[Page]
    """What it may list as well, so that an identical prompt hits."""


def _related(one: Page, other: Page) -> bool:
    """Whether a manager may keep one page for both."""
    alike = one.block.parent is other.block.parent and one.block.words[0] == other.block.words[0]
    return alike and one.group == other.group


class ConversationModel:
    def __init__(self, cache: CacheModel) -> None:
        self._cache, self._settings = cache, cache.settings
        self._active: dict[str, Seq] = {}
        self._records: dict[str, list[Record]] = defaultdict(list)
        self._released: dict[str, list[Record]] = defaultdict(list)
        self._arrived: set[Seq] = set()
        self._overlaps: list[Seq] = []
        """The requests that arrived while their conversation had an active turn."""

    def arrived(self, seq: Seq) -> None:
        if seq in self._arrived:
            return  # It begins again after a failed load, and is the same turn.
        self._arrived.add(seq)
        name = seq.request.conversation
        tracked = self._settings.max_turns and self._settings.reuse and seq not in self._overlaps
        if name and tracked and self._active.setdefault(name, seq) is not seq:
            self._overlaps.append(seq)

    def check_warnings(self, notices: Iterable[Notice]) -> None:
        warnings = [notice.message for notice in notices if notice.topic == "overlap"]
        names = [str(seq.request.conversation) for seq in self._overlaps]
        if len(warnings) != len(names) or not all(map(str.__contains__, warnings, names)):
            raise Violation(
                "CONV-4",
                "overlapping turns and warnings do not match",
                expected=f"one that names the conversation for each of {self._overlaps}",
                found=warnings,
            )

    def computed(self, seq: Seq) -> None:
        if seq.position >= seq.prompt_length and (name := self.end_turn(seq)):
            if length := self._committed(seq):
                self._records[name].append(self._record(seq, length))
            self._release_all_but(name, self._settings.max_turns or 0)

    def end_turn(self, seq: Seq) -> str | None:
        """If the request was a conversation's active turn it no longer is. Returns which."""
        name = seq.request.conversation
        if name is None or self._active.get(name) is not seq:
            return None
        del self._active[name]
        return name

    def preempted(self, seq: Seq) -> None:
        self.end_turn(seq)
        self._arrived.discard(seq)

    def closed(self, name: str) -> None:
        self._active.pop(name, None)
        self._release_all_but(name, 0)

    def reset(self) -> None:
        self._records.clear()
        self._released.clear()

    def lists(self, page: Page) -> bool:
        return any(page in record.listed for record in self._live_records())

    def _live_records(self) -> list[Record]:
        return [record for records in self._records.values() for record in records]

    def _committed(self, seq: Seq) -> int:
        if (snapshots := self._settings.snapshots) is None:
            return seq.prompt_length
        points = snapshot_points(snapshots, self._settings.policy, seq.prompt_length)
        return max([seq.local_hit, *(point for point in points if point > (seq.hit or 0))])

    def _record(self, seq: Seq, length: int) -> Record:
        size = self._settings.block
        blocks = self._cache.ledger.chain(seq.scope, seq.words[:length])

        def pages(position: int) -> dict[Page, int]:
            return {
                Page(blocks[index], group): index
                for group, rule in enumerate(self._cache.rules)
                if not rule.keeps_all and (position == length or not rule.is_state)
                for index in rule.blocks_read(position, size)
                if index >= blocks_for(rule.sinks, size)
            }

        return Record(seq, pages(length), set(pages(length - 1)))

    def _is_exact(self) -> bool:
        """Whether the manager's records are surely the model's. It may fail to make one when it
        is short of pages, and a takeover or a branch snapshot changes what one lists."""
        branches = (self._settings.snapshots or {}).get("enable_branch_snapshot")
        return self._settings.copies and not (branches or self._cache.budget.has_been_short)

    def _release_all_but(self, name: str, keep: int) -> None:
        records = self._records[name]
        due, records[:] = records[: -keep or None], records[-keep:] if keep else []
        self._released[name] += due
        for record in due if self._is_exact() else self._released[name]:
            self._release(record)

    def _release(self, record: Record) -> None:
        ledger, live, held = self._cache.ledger, self._live_records(), self._cache.surely_held()
        exact, still_listed = self._is_exact(), {page for other in live for page in other.listed}
        for page in record.perhaps.union(record.listed):
            # A longer page serves a shorter one's tokens, and only its own records keep it.
            spared = {
                other: ledger.owed[other]
                for other in (held | still_listed if exact else held) & ledger.owed.keys()
                if _related(page, other) and len(other.block.words) >= len(page.block.words)
            }
            self._cache.forgive([page])
            ledger.owed |= spared
        wanted = still_listed.union(*(other.perhaps for other in live))
        for page, index in record.listed.items() if exact else ():
            if not any(_related(page, other) for other in wanted) and not self._may_hold(
                record, page, index
            ):
                ledger.allowed.discard(page)
                ledger.freed.add(page)

    def _may_hold(self, record: Record, page: Page, index: int) -> bool:
        rule, size = self._cache.rules[page.group], self._settings.block
        into_block = record.seq.words[: index * size + 1]
        return any(
            seq.words[: len(into_block)] == into_block
            and seq.scope == record.seq.scope
            and index in rule.blocks_read(seq.position, size)
            for seq in (*self._cache.live, *self._cache.leaving)
        )
