"""Hits whose lookup the suite could not time, judged again once the next list of pages is in."""

from typing import NamedTuple

from kvconform.checks.model.cache import CacheModel
from kvconform.checks.model.lookup import Lookup
from kvconform.driver.state import Seq


class _LateHit(NamedTuple):
    lookup: Lookup
    hit: int
    required: int
    """The shortest hit that was known to be required when the hit was first checked."""
    is_after_eviction: bool


class LateHits:
    def __init__(self, model: CacheModel) -> None:
        self._model = model
        self._unjudged: dict[Seq, _LateHit] = {}

    def add(self, seq: Seq, lookup: Lookup, hit: int, required: int) -> None:
        if seq in self._model.waiting.cached_throughout:
            self._unjudged[seq] = _LateHit(lookup, hit, required, self._model.budget.has_been_short)

    def check(self) -> None:
        """Each hit must cover the pages that were listed both before its lookup and after it."""
        waiting, late_hits = self._model.waiting, self._unjudged
        owed = {
            seq: late.lookup.least_given(waiting.cached_throughout[seq])
            for seq, late in late_hits.items()
        }
        self._unjudged = {}
        waiting.forget_started_requests()
        for seq, late in late_hits.items():
            if late.hit < owed[seq]:
                raise late.lookup.miss(late.hit, owed[seq])
            is_exact = owed[seq] == late.hit == late.lookup.most
            if is_exact and late.required < late.hit:  # Otherwise it has been counted already.
                self._model.notes.count_hit("exact", is_after_eviction=late.is_after_eviction)
