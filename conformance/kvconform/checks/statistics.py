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
_QUIRKS = Allowance.LAST_PROMPT_TOKEN, Allowance.COPY_COUNTS_AT_ONCE, Allowance.LATE_COPY_IS_A_MISS
_Heard = events.Change | events.Admitted | events.Abandoned | events.Counted
_Counts = dict[Seq | None, Counter[str]]
"""By request, and under `None` for all together."""


class StatsCheck:
    def __init__(self, model: CacheModel) -> None:
        self._model, self._settings = model, model.settings
        self._attention = [rule for rule in model.state.rules if not rule.is_state]
        self._certain: _Counts = defaultdict(Counter)
        self._optional: _Counts = defaultdict(Counter)
        """By how much each count may exceed the certain one."""
        self._shifts: dict[Allowance, _Counts] = {quirk: defaultdict(Counter) for quirk in _QUIRKS}
        """How far each quirk may move the counts."""
        self._counters = model.settings.counters
        self._commits = 0
        """How many steps and releases there have been, each of which may have committed pages."""
        self._commits_at_lookup: dict[Seq, int] = {}
        self._queried: dict[Seq, int] = {}
        """The length of each request at its first grant, until that step has run."""
        self._preempted: set[Seq] = set()
        self._reported: Counter[str] = Counter()
        self._has_run = False
        """Whether any request has run since the last count."""
        self._has_lost_count = False

    def observe(self, event: _Heard) -> None:
        match event:
            case _ if self._has_lost_count or not self._model.state.keeps_stats:
                pass
            case events.Abandoned() | events.SkippingAhead() | events.Requeueing(has_wrong_kv=True):
                self._has_lost_count = self._model.allowances.use(Allowance.UNCOUNTED_STEP)
            case events.Admitted(seq) if seq.longest:
                self._has_lost_count = self._model.allowances.use(Allowance.PAGES_FOR_MAX_TOKENS)
            case events.Requeueing(seq):
                self._preempted.add(seq)
            case events.Scheduled(loads=loads):
                for span in loads:  # Its pages may count even if its request never runs.
                    self._count_load(None, span.stop)
                    longest = max(len(seq.tokens) for seq in self._model.state.live.values())
                    hits = {"hit_tokens": span.start, "new_hit_tokens": span.start}
                    self._add(self._optional, None, queried_tokens=longest, **hits)
            case events.Granted(seq) if not seq.first_step:
                self._queried.setdefault(seq, len(seq.tokens))
            case events.LookedUp(seq, hit) if hit % self._settings.block:
                self._commits_at_lookup[seq] = self._commits
                self._shift(Allowance.COPY_COUNTS_AT_ONCE, None, copied_blocks=len(self._attention))
            case events.Reserved(waiting):
                copies = len(self._attention) * sum(seq.hit is None for seq in waiting)
                self._shift(Allowance.COPY_COUNTS_AT_ONCE, None, copied_blocks=copies)
            case events.Forked(parent, child):
                for seq in parent, child:
                    groups = len(self._attention)
                    self._add(self._optional, seq, copied_blocks=groups, alloc_blocks=groups)
            case events.Released():
                self._commits += 1
            case events.Counted(new, totals, after_probe) if totals or any(vars(new).values()):
                clause = None
                if not self._has_run:  # Nothing should have been counted since the last time.
                    clause = "PROBE-2" if after_probe else "STAT-2"
                self._has_run = False
                self._reported.update(vars(new))
                self._compare(None, self._reported, clause)
                for seq, stats in totals.items():
                    self._compare(seq, {name: vars(stats)[name] for name in _PER_REQUEST}, clause)
            case events.Computed(seq, span, is_first):
                self._has_run = True
                self._count_step(seq, span)
                has_loaded = span.start and (seq.is_looked_up_unseen or span.start > seq.local_hit)
                if is_first:
                    counts = self._optional if seq.is_looked_up_unseen else self._certain
                    new_hit = 0 if seq in self._preempted else seq.local_hit
                    self._add(counts, seq, hit_tokens=seq.local_hit, new_hit_tokens=new_hit)
                    counts = self._certain if self._settings.reuse else self._optional
                    self._add(counts, seq, queried_tokens=self._queried.pop(seq))
                if is_first and has_loaded:
                    self._count_load(seq, span.start)
                elif is_first:
                    self._count_hit(seq, span.start)
                self._commits += 1

    @staticmethod
    def _add(counts: _Counts, seq: Seq | None, **more: int) -> None:
        for whose in {None, seq}:
            for name, count in more.items():
                counts[whose][name] += count

    def _shift(self, quirk: Allowance, seq: Seq | None, **more: int) -> None:
        if self._model.allowances.has(quirk):
            self._add(self._shifts[quirk], seq, **more)

    def _new_blocks(self, start: int, stop: int) -> int:
        size = self._settings.block
        return len(self._attention) * max(0, blocks_for(stop, size) - blocks_for(start, size))

    def _count_step(self, seq: Seq, span: range) -> None:
        if new := self._new_blocks(span.start, min(span.stop, len(seq.tokens) - seq.drafts)):
            kind = "missed_blocks" if span.start < seq.prompt_length else "gen_alloc_blocks"
            self._add(self._certain, seq, **{"alloc_blocks": new, kind: new})
            if span.start == seq.prompt_length - 1:
                self._shift(
                    Allowance.LAST_PROMPT_TOKEN, seq, missed_blocks=-new, gen_alloc_blocks=new
                )
        if for_drafts := self._new_blocks(span.start, span.stop) - new:
            self._add(self._optional, seq, alloc_blocks=for_drafts, gen_alloc_blocks=for_drafts)
        if self._settings.min_snapshot and span.stop % self._settings.block:
            groups = len(self._attention)  # Committing a partial block may copy it.
            self._add(self._optional, seq, copied_blocks=groups, alloc_blocks=groups)

    def _count_hit(self, seq: Seq, hit: int) -> None:
        size = self._settings.block
        partial = len(self._attention) * (hit % size > 0)
        whole = sum(len(rule.blocks_read(hit, size) - {hit // size}) for rule in self._attention)
        self._add(self._certain, seq, reused_blocks=whole + partial, full_reused_blocks=whole)
        self._add(self._certain, seq, partial_reused_blocks=partial)
        # A manager that is short of pages, or told not to copy, may take the block over.
        may_take_over = self._model.budget.has_been_short or not self._settings.copies
        if self._settings.traits.recomputes_in_place and not (hit + 1) % size:
            may_take_over |= hit == seq.prompt_length - 1
        copies = self._optional if may_take_over else self._certain
        self._add(copies, seq, copied_blocks=partial, alloc_blocks=partial)
        commits_at_lookup = self._commits_at_lookup.pop(seq, self._commits)
        if commits_at_lookup < self._commits or seq in self._model.refused_before:
            self._shift(Allowance.LATE_COPY_IS_A_MISS, seq, missed_blocks=partial)
        if self._model.state.config.has_state:
            lookups = self._certain if self._settings.reuse else self._optional
            self._add(lookups, seq, **{"snapshot_hits" if hit else "snapshot_misses": 1})

    def _count_load(self, seq: Seq | None, end: int) -> None:
        """Whole local blocks count as reused. Loaded ones count as reused, missed or neither."""
        groups = len(self._attention)
        local = 0 if not seq or seq.is_looked_up_unseen else seq.local_hit // self._settings.block
        reused = local * sum(rule.keeps_all for rule in self._attention)
        self._add(self._certain, seq, reused_blocks=reused, full_reused_blocks=reused)
        rest = self._new_blocks(0, end) - reused
        self._add(
            self._optional, seq, reused_blocks=rest, full_reused_blocks=rest, missed_blocks=rest
        )
        self._add(self._optional, seq, partial_reused_blocks=groups, copied_blocks=groups)
        self._add(
            self._optional, seq, alloc_blocks=rest + groups, snapshot_hits=1, snapshot_misses=1
        )

    def _compare(self, seq: Seq | None, found: Mapping[str, int], clause: str | None) -> None:
        for name, count in found.items():
            least = self._certain[seq][name]
            most = least + self._optional[seq][name]
            if least <= count <= most or name not in self._counters:
                continue
            violation = Violation(
                clause or ("STAT-3" if name.startswith("snapshot") else "STAT-1"),
                f"`{name}` is wrong for " + (f"request {seq}" if seq else "the sum of all steps"),
                gist=f"{name}, {seq}" if seq else name,
                expected=least if least == most else f"{least} to {most}",
                found=count,
            )
            shifts = {quirk: counts[seq][name] for quirk, counts in self._shifts.items()}
            error = count - most if count > most else count - least
            helpful = {quirk: n for quirk, n in shifts.items() if n and (n > 0) == (error > 0)}
            if abs(sum(helpful.values())) < abs(error):
                raise violation
            for quirk in helpful:
                self._model.allowances.use(quirk)
