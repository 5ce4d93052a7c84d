"""Which pages have been cached for all the time in which a queued request may be looked up.

Its lookup happens at an unknown moment, between other requests' allocations. A page was surely
there if every list before and after has it in one place, to which nothing was written meanwhile.
"""

from kvconform.driver import events
from kvconform.driver.state import Listed, Seq, State

_Heard = events.Scheduled | events.Wrote | events.Listing | events.Emptied


class WaitingModel:
    def __init__(self, state: State) -> None:
        self._state = state
        self.cached_throughout: dict[Seq, Listed] = {}
        """For each queued request, the pages that every list has had while it has waited."""

    def observe(self, event: _Heard) -> None:
        match event:
            case events.Scheduled():
                self._begin_for_queued_requests()
            case events.Wrote() if self.cached_throughout:
                self._drop_rewritten(event)
            case events.Listing(listed):
                for seq, earlier in self.cached_throughout.items():
                    self.cached_throughout[seq] = [
                        dict(before.items() & now.items())
                        for before, now in zip(earlier, listed, strict=True)
                    ]
            case events.Emptied():
                self.cached_throughout = dict.fromkeys(self.cached_throughout, self._nothing())

    def forget_started_requests(self) -> None:
        """Stop following the requests that are no longer queued."""
        queued = {seq for seq in self._state.live.values() if seq.hit is None}
        for seq in self.cached_throughout.keys() - queued:
            del self.cached_throughout[seq]

    def _begin_for_queued_requests(self) -> None:
        """Follow each queued request from the list that was taken before this reservation."""
        for seq in self._state.live.values():
            if seq.hit is None and self._state.asks_for_list:
                self.cached_throughout.setdefault(seq, self._state.listed or self._nothing())

    def _drop_rewritten(self, write: events.Wrote) -> None:
        """A page may have been evicted, and then given to a request that computes it again."""
        pool = self._state.layout.groups[write.group].pool
        # A state reaches the cache by a copy, which may go to any place.
        is_copied = self._state.rules[write.group].is_state
        written = {
            (value, (pool, slot))
            for access in write.accesses
            for value, slot in zip(access.values.tolist(), access.slots.tolist(), strict=True)
        }
        for seq, listed in self.cached_throughout.items():
            kept = dict(listed[write.group])
            for value, place in written:
                if value in kept and (is_copied or kept[value] == place):
                    del kept[value]
            self.cached_throughout[seq] = [*listed[: write.group], kept, *listed[write.group + 1 :]]

    def _nothing(self) -> Listed:
        return [{} for _ in self._state.rules]
