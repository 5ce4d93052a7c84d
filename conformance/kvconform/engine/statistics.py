"""Holds a manager's statistics to the counts that its steps imply."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from kvconform.engine.backend import Backend
from kvconform.engine.errors import Violation
from kvconform.engine.model.cache import CacheModel
from kvconform.engine.rules import blocks_for
from kvconform.engine.sequence import Seq

_PER_REQUEST = ("reused_blocks", "missed_blocks", "alloc_blocks")


class Bounds:
    def __init__(self) -> None:
        self.least: Counter[str] = Counter()
        self.most: Counter[str] = Counter()


class StatsAudit:
    def __init__(self, backend: Backend, model: CacheModel) -> None:
        self._backend, self._settings, self._budget = backend, model.settings, model.budget
        rules = model.rules
        self._attention = [rule for rule in rules if not rule.is_state]
        self._has_state = len(self._attention) < len(rules)
        self._expected = Bounds()
        self._by_request: dict[Seq, Bounds] = defaultdict(Bounds)
        self.reported: Counter[str] = Counter()
        """All that the manager has reported so far."""

    def computed(self, seq: Seq, span: range, *, is_first: bool) -> None:
        size, groups = self._settings.block, len(self._attention)
        new = groups * (blocks_for(span.stop, size) - blocks_for(span.start, size))
        certain, possible = Counter({"alloc_blocks": new}), Counter[str]()
        if span.start == seq.prompt_length - 1:
            # Upstream counts the block of the last prompt token as generation, if it comes alone.
            possible.update(missed_blocks=new, gen_alloc_blocks=new)
        else:
            certain["missed_blocks" if span.start < seq.prompt_length else "gen_alloc_blocks"] = new
        if is_first:
            self._count_hit(span.start, certain, possible)
        if self._settings.min_snapshot and span.stop % size:
            possible.update(copied_blocks=groups, alloc_blocks=groups)  # A committed tail.
        for bounds in (self._expected, self._by_request[seq]):
            bounds.least.update(certain)
            bounds.most.update(certain)
            bounds.most.update(possible)

    def check(self, seqs: Collection[Seq], clause: str | None = None) -> None:
        """With `clause`, nothing has run since the last check, and any change breaks it."""
        new = self._backend.stats("take_stats")
        if clause and not any(new.values()) and not seqs:
            return
        self.reported.update(new)
        self._compare(
            "all steps so far", {n: self.reported[n] for n in new}, self._expected, clause
        )
        for seq in seqs:
            totals = self._backend.stats("request_stats", seq.name)
            wanted = {name: totals[name] for name in _PER_REQUEST}
            self._compare(f"request {seq}", wanted, self._by_request[seq], clause)

    def _count_hit(self, hit: int, certain: Counter[str], possible: Counter[str]) -> None:
        size = self._settings.block
        partial = len(self._attention) * (hit % size > 0)
        reused = sum(len(rule.blocks_read(hit, size)) for rule in self._attention)
        certain.update(
            reused_blocks=reused, full_reused_blocks=reused - partial, partial_reused_blocks=partial
        )
        # A manager that is short of pages, or told not to copy, may take the block over.
        copies = certain if self._settings.copies and not self._budget.has_been_short else possible
        copies.update(copied_blocks=partial, alloc_blocks=partial)
        if self._has_state:
            counts = certain if self._settings.reuse else possible
            counts["snapshot_hits" if hit else "snapshot_misses"] += 1

    @staticmethod
    def _compare(what: str, found: Mapping[str, int], bounds: Bounds, clause: str | None) -> None:
        for name, count in found.items():
            least, most = bounds.least[name], bounds.most[name]
            if not least <= count <= most:
                raise Violation(
                    clause or ("STAT-3" if name.startswith("snapshot") else "STAT-1"),
                    f"`{name}` is wrong for {what}",
                    expected=least if least == most else f"{least} to {most}",
                    found=count,
                )
