"""Each hit and each probe, against the model and against each other."""

from kvconform.checks.allowances import Allowance
from kvconform.checks.model.cache import CacheModel
from kvconform.checks.model.lookup import Lookup
from kvconform.driver import events
from kvconform.driver.errors import Violation
from kvconform.driver.state import Prompt


class HitCheck:
    def __init__(self, model: CacheModel) -> None:
        self._model, self._excuse = model, model.allowances.grant
        self._last_probe: events.Probed | None = None

    def observe(self, event: events.Probed | events.Change) -> None:
        if isinstance(event, events.Probed):
            self._check_probe(event)
        elif isinstance(event, events.LookedUp):
            self._check_hit(event)
        self._last_probe = event if isinstance(event, events.Probed) else None

    def _check_probe(self, probe: events.Probed) -> None:
        prompt, matched, before, after = probe
        if after != before:
            raise Violation("PROBE-2", "a probe changed the usage", expected=before, found=after)
        lookup = Lookup(self._model, "a probe", prompt)
        lookup.check_may_hit(matched)
        lookup.check_must_hit(matched)

    def _check_hit(self, event: events.LookedUp) -> None:
        seq, hit, rivals, has_external_tokens = event
        if self._excuse(Allowance.UNSEEN_LOOKUP, seq.is_looked_up_unseen):
            return
        is_stale = self._excuse(Allowance.EXTERNAL_TOKENS, has_external_tokens)
        is_stale = is_stale or self._excuse(Allowance.WAITED, seq in self._model.found_no_room)
        prompt, probe = Prompt(seq.tokens[:-1], seq.scope, seq.media), self._last_probe
        if probe and probe.prompt == prompt and probe.matched != hit and not (is_stale or rivals):
            hits = {"expected": f"a hit of {probe.matched}", "found": f"a hit of {hit}"}
            message = f"{seq}'s hit is not what a probe said just before"
            raise Violation("PROBE-1", message, request=seq, **hits)
        lookup = Lookup(self._model, seq.name, prompt)
        lookup.check_may_hit(hit)
        is_tight = rivals and not self._model.budget.is_ample_for([seq, *rivals])
        if not (is_stale or self._excuse(Allowance.RIVALS, is_tight)):
            lookup.check_must_hit(hit)
