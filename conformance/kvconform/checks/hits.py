"""Checks each hit and each probe against the model, and a hit against the probe before it."""

from kvconform.checks.allowances import Allowance
from kvconform.checks.late_hits import LateHits
from kvconform.checks.model.cache import CacheModel
from kvconform.checks.model.ledger import common_length
from kvconform.checks.model.lookup import PROBE, Lookup
from kvconform.driver import events
from kvconform.driver.errors import Violation
from kvconform.driver.fingerprints import token_keys
from kvconform.driver.state import Prompt, Seq
from kvconform.results import Finding

_OfLookups = events.Probed | events.Admitted | events.Listing
_Heard = _OfLookups | events.Displacing | events.Stepped | events.Change


class HitCheck:
    def __init__(self, model: CacheModel) -> None:
        self._model, self._state = model, model.state
        self._last_probe: events.Probed | None = None
        self._floors: dict[Seq, int] = {}
        """For each request that is looked up at a time that the suite does not know, the shortest
        hit that was required at any of the possible times."""
        self._loaded: set[Seq] = set()
        """The requests whose load ended before their hit was reported."""
        self._scheduled = events.Scheduled({}, ())
        self._preempted: list[Seq] = []
        """The requests preempted since the latest list. They may have committed pages since."""
        self._late_hits = LateHits(model)
        self._unlisted: dict[Seq, Violation] = {}
        """Hits on pages that are not listed. Each is raised only after its request's first step,
        so that wrong KV, which shows the cause better, is reported first."""

    def observe(self, event: _Heard) -> None:
        match event:
            case events.Listing():
                self._preempted.clear()
                self._late_hits.check()
                return
            case events.Displacing(victims):
                self._preempted += victims
            case events.Scheduled():
                self._scheduled = event
            case events.Probed():
                self._check_probe(event)
            case events.LookedUp(seq) if not seq.is_looked_up_unseen:
                self._check_against_probe(event)
                self._check_hit(event)
            case events.Computed(seq) | events.Released(seq) if seq in self._unlisted:
                raise self._unlisted.pop(seq)
            case events.LoadEnded(seq) if seq.hit is None:
                self._loaded.add(seq)
            case events.Skipping(seq, start) if seq.is_looked_up_unseen:
                # After a failed load, the scripted connector's tokens count in `start` too.
                is_unbounded = not self._state.config.store
                floor = self._floors.pop(seq, None)
                self._judge(self._lookup(seq), start, floor, is_unbounded=is_unbounded)
            case events.SkippingAhead(seq, start):
                self._lookup(seq).check_may_hit(start)
            case events.Admitted(seq) if seq.is_looked_up_unseen:
                self._lower_floor(seq)
            case events.Requeueing(seq, has_wrong_kv) if has_wrong_kv or self._state.config.store:
                self._floors[seq] = min(seq.local_hit, self._lookup(seq).least)
            case events.Emptied():
                self._floors = dict.fromkeys(self._state.live.values(), 0)
            case events.Stepped():
                self._lower_floors_of_waiting_requests()
        if not isinstance(event, events.Admitted):
            self._last_probe = event if isinstance(event, events.Probed) else None

    def _lookup(self, seq: Seq) -> Lookup:
        return Lookup(self._model, seq.name, _prompt_of(seq), has_store=self._state.config.store)

    def _lower_floor(self, seq: Seq) -> None:
        self._floors[seq] = min(self._floors.get(seq, len(seq.tokens)), self._lookup(seq).least)

    def _lower_floors_of_waiting_requests(self) -> None:
        """A manager may look a queued request up in any step, whether or not it is asked for."""
        for seq in self._state.live.values():
            if seq.hit is None:
                self._lower_floor(seq)

    def _check_hit(self, event: events.LookedUp) -> None:
        seq, hit, rivals = event
        floor = self._floors.pop(seq, None)
        is_unbounded = seq in self._loaded
        self._loaded.discard(seq)
        is_late = floor is not None or bool(rivals) or bool(self._state.pending)
        # If a lookup in an earlier step took a partial block over, the list no longer has it.
        may_have_taken_over = floor is not None and hit % self._state.block > 0
        listed = None if is_unbounded or may_have_taken_over else self._state.listed
        in_flight = self._in_flight(seq) if is_late else None
        lookup = Lookup(self._model, seq.name, _prompt_of(seq), listed=listed, in_flight=in_flight)
        self._judge(lookup, hit, floor, is_unbounded=is_unbounded)
        if violation := lookup.unlisted(hit):
            self._unlisted[seq] = violation
        if is_late and lookup.matches_anything:
            self._late_hits.add(seq, lookup, hit, required=_least(lookup, floor))

    def _in_flight(self, seq: Seq) -> int:
        """How many of the request's tokens others may have committed since the latest list."""
        publishes = self._state.settings.traits.publishes
        ends = {other: other.most_granted for other in self._preempted}
        if publishes == "next_step":
            ends |= {other: other.most_granted for other in self._state.live.values()}
        granted = self._scheduled.granted
        shared_at_once = granted if publishes == "reserved" else self._scheduled.passes_on
        ends |= {other: granted[other].stop for other in shared_at_once if other is not seq}
        shared = [
            common_length(other.keys[:end], seq.keys)
            for other, end in ends.items()
            if other.scope == seq.scope
        ]
        return max(shared, default=0)

    def _check_probe(self, probe: events.Probed) -> None:
        before, after = probe.usage_before, probe.usage_after
        if after != before:
            raise Violation("PROBE-2", "a probe changed the usage", expected=before, found=after)
        lookup = Lookup(self._model, PROBE, probe.prompt, listed=self._state.listed)
        is_queued = any(seq.hit is None for seq in self._state.live.values())
        if self._state.config.store and is_queued:
            # Whatever the store has may have been loaded for that request, and committed.
            self._judge(lookup, probe.matched, None, is_unbounded=True)
            return
        self._judge(lookup, probe.matched, None)
        violation = lookup.unlisted(probe.matched)
        if violation and probe.matched > self._shared_with_recovering_requests(probe.prompt):
            raise violation

    def _shared_with_recovering_requests(self, prompt: Prompt) -> int:
        """How many of the prompt's tokens may be cached in pages that are not written yet.

        After a failed load, a request may keep its reserved pages and compute them next.
        """
        if self._state.settings.traits.publishes != "reserved":
            return 0
        keys = token_keys(prompt.tokens, prompt.media)
        shared = [
            common_length(seq.keys, keys)
            for seq in self._state.live.values()
            if seq.hit is None and seq.is_looked_up_unseen and seq.scope == prompt.scope
        ]
        return max(shared, default=0)

    def _check_against_probe(self, event: events.LookedUp) -> None:
        """A hit equals a probe of the same prompt, if the cache cannot have changed in between."""
        seq, hit, rivals = event
        probe = self._last_probe
        if probe is None or probe.prompt != _prompt_of(seq) or probe.matched == hit:
            return
        may_have_changed = bool(rivals) or seq in self._floors
        # A probe is not told of the last token, so it cannot know that its block is whole.
        is_in_place = self._state.settings.traits.recomputes_in_place and hit == len(seq.tokens) - 1
        # Nor can it know that a draft model's last entry would match.
        if not (may_have_changed or is_in_place or self._state.config.has_draft_model):
            hits = {"expected": f"a hit of {probe.matched}", "found": f"a hit of {hit}"}
            message = f"{seq}'s hit is not what a probe said just before"
            raise Violation("PROBE-1", message, request=seq, **hits)

    def _judge(
        self, lookup: Lookup, hit: int, floor: int | None, *, is_unbounded: bool = False
    ) -> None:
        """Hold a hit to its bounds. With `is_unbounded`, the suite does not know the upper one."""
        if not is_unbounded:
            lookup.check_may_hit(hit)
        if not lookup.matches_anything:
            return
        least = _least(lookup, floor)
        notes, is_after_eviction = self._model.notes, self._model.budget.has_been_short
        notes.count_hit("judged", is_after_eviction=is_after_eviction)
        if least == hit == lookup.most:
            notes.count_hit("exact", is_after_eviction=is_after_eviction)
        if hit < least:
            raise lookup.miss(hit, lookup.least)
        # What has become required since a possible time of the lookup needs no allowance.
        excuse = lookup.excuse_for(max(hit, lookup.least))
        if excuse is None:
            return
        allowance, length = excuse
        self._model.allowances.use(allowance)
        # There is no advisory if the lookup may have come before the pages were committed.
        if allowance is Allowance.NEEDLESS_EVICTION and floor is None:
            self._advise_against_eviction(lookup.miss(hit, length).finding)

    def _advise_against_eviction(self, miss: Finding) -> None:
        if self._model.settings.traits.eviction not in ("leaf_lru", "by_use"):
            message = f"{miss.message}: they were dropped although their pages were not needed"
            self._model.notes.advise(Finding("EVICT-4", message, miss.details))


def _least(lookup: Lookup, floor: int | None) -> int:
    return lookup.least if floor is None else min(floor, lookup.least)


def _prompt_of(seq: Seq) -> Prompt:
    """What is looked up for a request: all but its last token, which is always computed."""
    return Prompt(seq.tokens[:-1], seq.scope, seq.media)
