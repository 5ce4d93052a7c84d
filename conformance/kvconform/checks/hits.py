"""Each hit and each probe, against the model and against each other."""

from kvconform.checks.model.cache import CacheModel, Doubt
from kvconform.checks.model.ledger import Page
from kvconform.checks.model.lookup import PROBE, Lookup
from kvconform.driver import events
from kvconform.driver.errors import Violation
from kvconform.driver.state import Prompt, Seq
from kvconform.results import Finding


class HitCheck:
    def __init__(self, model: CacheModel) -> None:
        self._model, self._state = model, model.state
        self._last_probe: events.Probed | None = None
        self._floors: dict[Seq, int] = {}
        """For a request whose hit is told late: the least that was required at any time at which
        it may have been looked up."""
        self._loaded: set[Seq] = set()
        """Those whose load has ended before their hit was told."""
        self._attempts_seen = 0
        """The allocations whose victims have been seen."""
        self._attempts_by_step: list[int] = []
        """Those up to the end of each reservation."""
        self._steps_seen = 0

    def observe(
        self, event: events.Probed | events.Admitted | events.Inspected | events.Change
    ) -> None:
        match event:
            case events.Probed():
                self._check_probe(event)
            case events.LookedUp(seq, hit, rivals) if not seq.is_looked_up_unseen:
                self._check_against_probe(event)
                is_tight = bool(rivals) and not self._model.budget.is_ample_for([seq, *rivals])
                floor, is_past = self._floors.pop(seq, None), seq in self._loaded
                self._judge(self._lookup(seq), hit, floor, is_tight, is_past=is_past)
            case events.LoadEnded(seq) if seq.hit is None:
                self._loaded.add(seq)
            case events.Skipping(seq, start) if seq.is_looked_up_unseen:
                is_tight = not self._model.budget.is_ample_for(self._state.live.values())
                lookup, floor = self._lookup(seq), self._floors.pop(seq, None)
                self._judge(lookup, start, floor, is_tight, is_past=not self._state.config.store)
            case events.Admitted(seq) if seq.is_looked_up_unseen:
                self._lower_floor(seq)
            case events.Requeueing(seq, has_wrong_kv) if has_wrong_kv or self._state.config.store:
                self._floors[seq] = min(seq.local_hit, self._lookup(seq).least)
            case events.Emptied():
                self._floors = dict.fromkeys(self._state.live.values(), 0)
            case events.Reserved():
                self._attempts_by_step.append(self._model.budget.attempts)
            case events.Inspected() if self._attempts_by_step:
                self._settle()
        if not isinstance(event, events.Admitted):
            self._last_probe = event if isinstance(event, events.Probed) else None

    def _lookup(self, seq: Seq) -> Lookup:
        prompt = Prompt(seq.tokens[:-1], seq.scope, seq.media)
        return Lookup(self._model, seq.name, prompt, loads=self._state.config.store)

    def _lower_floor(self, seq: Seq) -> None:
        self._floors[seq] = min(self._floors.get(seq, len(seq.tokens)), self._lookup(seq).least)

    def _check_probe(self, probe: events.Probed) -> None:
        before, after = probe.usage_before, probe.usage_after
        if after != before:
            raise Violation("PROBE-2", "a probe changed the usage", expected=before, found=after)
        self._judge(Lookup(self._model, PROBE, probe.prompt), probe.matched, None, is_tight=False)

    def _check_against_probe(self, event: events.LookedUp) -> None:
        (seq, hit, rivals), probe = event, self._last_probe
        is_in_place = self._state.settings.traits.recomputes_in_place and hit == len(seq.tokens) - 1
        if is_in_place or not probe or rivals or seq in self._floors or probe.matched == hit:
            return
        if probe.prompt == Prompt(seq.tokens[:-1], seq.scope, seq.media):
            hits = {"expected": f"a hit of {probe.matched}", "found": f"a hit of {hit}"}
            message = f"{seq}'s hit is not what a probe said just before"
            raise Violation("PROBE-1", message, request=seq, **hits)

    def _judge(
        self, lookup: Lookup, hit: int, floor: int | None, is_tight: bool, *, is_past: bool = False
    ) -> None:
        """With `is_tight`, others may have evicted pages earlier in the same call.

        With `is_past`, the request has loaded or computed since, and may hold other pages now.
        """
        if not is_past:
            lookup.check_may_hit(hit)
        if not lookup.matches_anything:
            return
        least = lookup.least if floor is None else min(floor, lookup.least)
        self._count(is_exact=least == hit == lookup.most)
        is_in_doubt = is_tight or self._may_have_evicted_unseen()
        if hit < least:
            self._miss(lookup.miss(hit, lookup.least), lookup.pages_for(lookup.least), is_in_doubt)
        elif excuse := lookup.excuse_for(hit if floor is None else max(hit, lookup.least)):
            (allowance, length), allowances = excuse, self._model.allowances
            allowances.count(allowance)
            advisory = allowances.advisory(allowance, lookup.miss(hit, length).finding)
            if advisory and floor is None:  # Or else the pages may have come after the lookup.
                self._miss(advisory, lookup.pages_for(length), is_in_doubt)

    def _miss(self, verdict: Violation | Finding, pages: list[Page], is_in_doubt: bool) -> None:
        if is_in_doubt:
            self._model.doubts.append(Doubt(verdict, pages, len(self._attempts_by_step) + 1))
        else:
            self._pronounce(verdict)

    def _pronounce(self, verdict: Violation | Finding) -> None:
        if isinstance(verdict, Violation):
            raise verdict
        self._model.notes.advise(verdict)

    def _stands(self, doubt: Doubt) -> bool:
        ledger = self._model.ledger
        is_advisory = isinstance(doubt.verdict, Finding)
        return all(map(ledger.is_expected if is_advisory else ledger.is_required, doubt.pages))

    def _count(self, *, is_exact: bool) -> None:
        for suffix in ("", "_after_eviction") if self._model.budget.has_been_short else ("",):
            self._model.notes.hits["judged" + suffix] += 1
            self._model.notes.hits["exact" + suffix] += is_exact

    def _may_have_evicted_unseen(self) -> bool:
        """A victim shows only when its page is written: by the next step, or by its copies."""
        model, traits = self._model, self._model.settings.traits
        has_allocated = model.budget.attempts > self._attempts_seen or traits.spare_pages
        return model.budget.has_been_short and bool(has_allocated or self._state.pending)

    def _settle(self) -> None:
        model, connector = self._model, self._state.connector
        for seq in self._state.live.values():
            was_tried = seq in model.passed_over or seq.name in connector.questions
            if seq.hit is None and (was_tried or seq.is_looked_up_unseen):
                self._lower_floor(seq)
        self._attempts_seen = self._attempts_by_step[self._steps_seen]
        self._steps_seen += 1
        standing = list(filter(self._stands, model.doubts))
        model.doubts[:] = [doubt for doubt in standing if doubt.reservations > self._steps_seen]
        for doubt in standing:
            if doubt.reservations <= self._steps_seen:
                self._pronounce(doubt.verdict)
