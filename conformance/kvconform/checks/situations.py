"""Names the situations that events show, so that a test can see what each case reaches.

Where the suite cannot see an event itself, such as an eviction, its possibility counts.
"""

from collections.abc import Iterator, Sequence

from kvconform.checks.model.cache import CacheModel
from kvconform.checks.model.ledger import common_length
from kvconform.driver import events
from kvconform.driver.state import Seq
from kvconform.protocol import Usage

_Other = events.Abandoned | events.Measured | events.Probed | events.Announced | events.Damaged
_Heard = events.Change | events.Cancelled | _Other
_Shown = Iterator[tuple[str, object]]
"""Each situation that an event could show, and whether it does."""
_PLAIN = {
    events.Probed: "probe",
    events.Reverted: "revert",
    events.Suspended: "suspension",
    events.Abandoned: "abandoned step",
    events.ConversationClosed: "conversation closed",
    events.Emptied: "reset",
    events.Forked: "fork",
    events.Damaged: "damaged store",
    events.Cancelled: "cancelled transfer",
}


class Situations:
    def __init__(self, model: CacheModel) -> None:
        self._model, self._state, self._size = model, model.state, model.state.block
        self.shown: dict[str, bool] = {}

    def observe(self, event: _Heard) -> None:
        for name, is_shown in self._of(event) if not self._state.is_ending else ():
            self.shown[name] = self.shown.get(name, False) or bool(is_shown)

    def _of(self, event: _Heard) -> _Shown:
        state, ledger = self._state, self._model.ledger
        match event:
            case events.LookedUp(seq, hit):
                yield from self._of_hit(seq, hit)
            case events.Skipping(seq, start):
                yield "load", state.config.connector and start > seq.position
                yield "hit through a store", state.config.store and start
                yield from self._of_hit(seq, start)
            case events.Scheduled(granted, loads):
                in_decode = {span.start >= seq.prompt_length for seq, span in granted.items()}
                yield "batch", len(granted) > 1
                yield "prefill beside decode", len(in_decode) > 1
                yield "asynchronous load", loads
                yield "step reserved ahead", state.pending
            case events.Computed(seq, span):
                yield from self._of_step(seq, span)
            case events.Reserved(waiting):
                yield "no room", waiting and not self._model.budget.fits()
                yield "warning", state.notices
                yield "overlapping turns", self._model.turns.overlaps
            case events.Denied():
                yield "no room", True
            case events.Measured(usages):
                yield "eviction", self._model.budget.may_have_evicted or self._caches_below(usages)
                yield "lower tier", any(pool.tier != "device" for pool in state.layout.pools)
            case events.Released(seq, reason):
                is_in_prefill = 0 < seq.most_granted < seq.prompt_length
                yield "abort in prefill", reason == "aborted" and is_in_prefill
                yield "abort", reason == "aborted"
                yield "preemption", reason == "preempted"
                yield "save", seq.name in state.connector.saves
            case events.Requeueing(has_wrong_kv=has_wrong_kv):
                yield "failed load", has_wrong_kv and not state.updates
            case events.Emptied():
                yield "new weights", state.updates
            case events.Announced(kv_events):
                yield "KV events", kv_events
        yield "record released", ledger.freed
        for kind, name in _PLAIN.items():
            yield name, isinstance(event, kind)

    def _of_hit(self, seq: Seq, hit: int) -> _Shown:
        state, size = self._state, self._size
        others = [other for other in state.admitted[-16:] if other is not seq]
        shared = {
            other: min(common_length(other.tokens, seq.tokens), other.position) for other in others
        }
        owners = [other for other in others if hit and shared[other] >= hit]
        yield "hit", hit
        yield "miss", others and not hit
        # Another request shares more than was hit, or has a prompt that parts from this one.
        is_near_miss = any(
            hit < n < len(seq.tokens) or hit + size <= n or 0 < n < other.position
            for other, n in shared.items()
        )
        yield "near miss", is_near_miss
        yield "partial hit", hit % size
        yield "hit on a live request", any(state.live.get(other.name) is other for other in owners)
        yield "hit on a reply", owners and all(other.prompt_length < hit for other in owners)
        yield "hit after eviction", hit and self._model.budget.has_been_short
        yield "hit on a state", hit and state.config.has_state
        yield "hit past a window", any(r.recent < hit and not r.is_state for r in state.rules)
        yield "hit in a scope", hit and (seq.scope.salt or seq.scope.lora_id is not None)
        yield "hit on media", any(item.start < hit for item in seq.media)
        yield "hit from a lower tier", hit and self._caches_below(state.polled)

    def _of_step(self, seq: Seq, span: range) -> _Shown:
        state, size = self._state, self._size
        last_block = (span.stop - 1) // size * size
        windows = [rule for rule in state.rules if not rule.is_state]
        is_turn = seq.request.conversation and state.settings.max_turns
        yield "chunked prefill", span.stop < seq.prompt_length
        yield "decode", span.start >= seq.prompt_length
        yield "decode into a new block", last_block >= max(seq.prompt_length, span.start)
        yield "window slides", any(rule.recent + size <= span.stop for rule in windows)
        yield "drafts", seq.drafts
        yield "tree of drafts", seq.parents
        yield "turn ends", is_turn and span.stop == seq.prompt_length
        yield "duplicates", self._computes_a_duplicate(seq, span)

    def _computes_a_duplicate(self, seq: Seq, span: range) -> bool:
        """Whether another live request has computed the step's first block too."""
        start = span.start // self._size * self._size
        end = start + self._size
        return end <= span.stop and any(
            other.local_hit <= start < end <= other.position
            and (other.scope, other.keys[:end]) == (seq.scope, seq.keys[:end])
            for other in self._state.admitted[-16:]
            if other is not seq and self._state.live.get(other.name) is other
        )

    def _caches_below(self, usages: Sequence[Usage]) -> bool:
        pools = zip(self._state.layout.pools, usages, strict=True)
        return any(usage.cached for pool, usage in pools if pool.tier != "device")
