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


class StatsCheck:
    def __init__(self, model: CacheModel) -> None:
        self._model, self._settings, self._excuse = model, model.settings, model.allowances.grant
        self._attention = [rule for rule in model.state.rules if not rule.is_state]
        config = model.state.config
        transfers = config.connector or config.store or config.max_drafts
        self._allowance = Allowance.STATS_WITH_TRANSFERS if transfers else None
        # By request, and under `None` for all together.
        self._certain: dict[Seq | None, Counter[str]] = defaultdict(Counter)
        self._possible: dict[Seq | None, Counter[str]] = defaultdict(Counter)
        self._reported: Counter[str] = Counter()
        self._has_run = False
        """Whether any request has run since the last count."""

    def observe(self, event: events.Abandoned | events.Counted | events.Computed) -> None:
        match event:
            case events.Abandoned():
                self._allowance = self._allowance or Allowance.ABANDONED_STEP
            case events.Counted() if self._allowance:
                self._excuse(self._allowance)
            case events.Counted(new, totals, after_probe) if totals or any(vars(new).values()):
                clause = None if self._has_run else "PROBE-2" if after_probe else "STAT-2"
                self._has_run = False
                self._reported.update(vars(new))
                self._compare(None, self._reported, clause)
                for seq, stats in totals.items():
                    self._compare(seq, {name: vars(stats)[name] for name in _PER_REQUEST}, clause)
            case events.Computed(seq, span, is_first) if not self._allowance:
                self._has_run = True
                self._count_step(seq, span)
                if is_first:
                    self._count_hit(seq, span.start)

    def _add(self, seq: Seq, is_certain: object, **counts: int) -> None:
        for whose in (None, seq):
            (self._certain if is_certain else self._possible)[whose].update(counts)

    def _count_step(self, seq: Seq, span: range) -> None:
        size, groups = self._settings.block, len(self._attention)
        new = groups * (blocks_for(span.stop, size) - blocks_for(span.start, size))
        self._add(seq, True, alloc_blocks=new)
        if self._excuse(Allowance.LAST_PROMPT_TOKEN, new and span.start == seq.prompt_length - 1):
            self._add(seq, False, missed_blocks=new, gen_alloc_blocks=new)
        else:
            kind = "missed_blocks" if span.start < seq.prompt_length else "gen_alloc_blocks"
            self._add(seq, True, **{kind: new})
        if self._settings.min_snapshot and span.stop % size:  # A committed tail may be copied.
            self._add(seq, False, copied_blocks=groups, alloc_blocks=groups)

    def _count_hit(self, seq: Seq, hit: int) -> None:
        size = self._settings.block
        partial = len(self._attention) * (hit % size > 0)
        reused = sum(len(rule.blocks_read(hit, size)) for rule in self._attention)
        self._add(seq, True, reused_blocks=reused, partial_reused_blocks=partial)
        self._add(seq, True, full_reused_blocks=reused - partial)
        may_take_over = self._model.budget.has_been_short or not self._settings.copies
        copies = not self._excuse(Allowance.TAKEOVER, partial and may_take_over)
        self._add(seq, copies, copied_blocks=partial, alloc_blocks=partial)
        if self._model.state.config.has_state:
            self._add(
                seq, self._settings.reuse, **{"snapshot_hits" if hit else "snapshot_misses": 1}
            )

    def _compare(self, seq: Seq | None, found: Mapping[str, int], clause: str | None) -> None:
        for name, count in found.items():
            least = self._certain[seq][name]
            if not least <= count <= (most := least + self._possible[seq][name]):
                raise Violation(
                    clause or ("STAT-3" if name.startswith("snapshot") else "STAT-1"),
                    f"`{name}` is wrong for " + (f"request {seq}" if seq else "all steps so far"),
                    expected=least if least == most else f"{least} to {most}",
                    found=count,
                )
