"""Holds a manager's statistics to the counts that its steps imply."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from kvconform.checks.allowances import Allowance
from kvconform.checks.model.cache import CacheModel
from kvconform.driver import events
from kvconform.driver.errors import Violation
from kvconform.driver.rules import blocks_for
from kvconform.driver.state import Seq

_PER_REQUEST = ("reused_blocks", "missed_blocks", "alloc_blocks")
_Counts = dict[Seq | None, Counter[str]]
"""By request, and under `None` for all together."""


class StatsCheck:
    def __init__(self, model: CacheModel) -> None:
        self._model, self._settings = model, model.settings
        self._attention = [rule for rule in model.state.rules if not rule.is_state]
        self._certain: _Counts = defaultdict(Counter)
        self._possible: _Counts = defaultdict(Counter)
        self._last_tokens: _Counts = defaultdict(Counter)
        """How the counts may shift if a last prompt token counts as generation."""
        self._reported: Counter[str] = Counter()
        self._has_run = False
        """Whether any request has run since the last count."""
        self._has_lost_count = False

    def observe(
        self,
        event: events.Abandoned
        | events.Requeueing
        | events.Scheduled
        | events.Counted
        | events.Computed,
    ) -> None:
        match event:
            case _ if self._has_lost_count or not self._model.state.keeps_stats:
                pass
            case events.Abandoned() | events.Requeueing(after_failed_load=True):
                self._has_lost_count = self._model.allowances.use(Allowance.UNCOUNTED_STEP)
            case events.Scheduled(loads=loads):
                for (
                    span
                ) in loads:  # Its pages may count before its request runs, or if it never does.
                    self._count_load(None, span.stop)
            case events.Counted(new, totals, after_probe) if totals or any(vars(new).values()):
                clause = None if self._has_run else "PROBE-2" if after_probe else "STAT-2"
                self._has_run = False
                self._reported.update(vars(new))
                self._compare(None, self._reported, clause)
                for seq, stats in totals.items():
                    self._compare(seq, {name: vars(stats)[name] for name in _PER_REQUEST}, clause)
            case events.Computed(seq, span, is_first):
                self._has_run = True
                self._count_step(seq, span)
                if (
                    is_first
                    and span.start
                    and (seq.is_looked_up_unseen or span.start > seq.local_hit)
                ):
                    self._count_load(seq, span.start)
                elif is_first:
                    self._count_hit(seq, span.start)

    @staticmethod
    def _add(counts: _Counts, seq: Seq | None, **more: int) -> None:
        for whose in {None, seq}:
            for name, count in more.items():
                counts[whose][name] += count

    def _new_blocks(self, start: int, stop: int) -> int:
        size = self._settings.block
        return len(self._attention) * max(0, blocks_for(stop, size) - blocks_for(start, size))

    def _count_step(self, seq: Seq, span: range) -> None:
        if new := self._new_blocks(span.start, min(span.stop, len(seq.tokens) - seq.drafts)):
            kind = "missed_blocks" if span.start < seq.prompt_length else "gen_alloc_blocks"
            self._add(self._certain, seq, **{"alloc_blocks": new, kind: new})
            if span.start == seq.prompt_length - 1:
                self._add(self._last_tokens, seq, missed_blocks=-new, gen_alloc_blocks=new)
        if for_drafts := self._new_blocks(span.start, span.stop) - new:
            self._add(self._possible, seq, alloc_blocks=for_drafts, gen_alloc_blocks=for_drafts)
        if self._settings.min_snapshot and span.stop % self._settings.block:
            groups = len(self._attention)  # A committed tail may be copied.
            self._add(self._possible, seq, copied_blocks=groups, alloc_blocks=groups)

    def _count_hit(self, seq: Seq, hit: int) -> None:
        size = self._settings.block
        partial = len(self._attention) * (hit % size > 0)
        reused = sum(len(rule.blocks_read(hit, size)) for rule in self._attention)
        whole = reused - partial
        self._add(self._certain, seq, reused_blocks=reused, full_reused_blocks=whole)
        self._add(self._certain, seq, partial_reused_blocks=partial)
        # A manager that is short of pages, or told not to copy, may take the block over.
        may_take_over = self._model.budget.has_been_short or not self._settings.copies
        copies = self._possible if may_take_over else self._certain
        self._add(copies, seq, copied_blocks=partial, alloc_blocks=partial)
        if self._model.state.config.has_state:
            lookups = self._certain if self._settings.reuse else self._possible
            self._add(lookups, seq, **{"snapshot_hits" if hit else "snapshot_misses": 1})

    def _count_load(self, seq: Seq | None, end: int) -> None:
        """A local hit's whole blocks are reused. A loaded one is reused, missed or neither."""
        groups = len(self._attention)
        local = 0 if not seq or seq.is_looked_up_unseen else seq.local_hit // self._settings.block
        reused = local * sum(rule.keeps_all for rule in self._attention)
        self._add(self._certain, seq, reused_blocks=reused, full_reused_blocks=reused)
        rest = self._new_blocks(0, end) - reused
        self._add(
            self._possible, seq, reused_blocks=rest, full_reused_blocks=rest, missed_blocks=rest
        )
        self._add(self._possible, seq, partial_reused_blocks=groups, copied_blocks=groups)
        self._add(
            self._possible, seq, alloc_blocks=rest + groups, snapshot_hits=1, snapshot_misses=1
        )

    def _compare(self, seq: Seq | None, found: Mapping[str, int], clause: str | None) -> None:
        for name, count in found.items():
            least = self._certain[seq][name]
            most = least + self._possible[seq][name]
            if least <= count <= most:
                continue
            violation = Violation(
                clause or ("STAT-3" if name.startswith("snapshot") else "STAT-1"),
                f"`{name}` is wrong for " + (f"request {seq}" if seq else "all steps so far"),
                expected=least if least == most else f"{least} to {most}",
                found=count,
            )
            shift = self._last_tokens[seq][name]
            is_shifted = least + min(0, shift) <= count <= most + max(0, shift)
            if not (
                is_shifted
                and self._model.allowances.use(Allowance.LAST_PROMPT_TOKEN, violation.finding)
            ):
                raise violation
