"""Valid managers that queue a request, and tell its hit only with its first grant."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from kvconform import protocol
from kvconform.faults.hooks import Hooked
from kvref.request import Request, RequestId


class LooksUpWhenScheduled(Hooked):
    """Queues each request, and finds its hit when its turn in a batch comes."""

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self._queued: dict[str, protocol.Request] = {}

    def admit(self, request: protocol.Request) -> int | protocol.Admission:
        self._queued[request.id] = request
        return protocol.Admission.QUEUED

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        arriving = [name for name in wanted if name in self._queued]
        for name in arriving:
            super().admit(self._queued[name])
        reservation = super().reserve({name: n for name, n in wanted.items() if name in self.live})
        for name in arriving:
            if name in reservation.granted:
                del self._queued[name]
            elif name in self.live:
                super().release(name, "preempted")
        return reservation

    def grant(self, request: Request, count: int) -> range | None:
        if request.id in self._queued and not request.history:
            self.look_up_again(request)
        return super().grant(request, count)

    def release(self, request: str, reason: protocol.Reason) -> None:
        if not self._queued.pop(request, None):
            super().release(request, reason)


class Preempts(LooksUpWhenScheduled):
    """When a request finds no room to decode, the youngest gives its pages back and is queued."""

    declares: ClassVar = {"retention": "unspecified"}

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self._admitted: dict[str, protocol.Request] = {}

    def admit(self, request: protocol.Request) -> int | protocol.Admission:
        self._admitted[request.id] = request
        return super().admit(request)

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        decoding = [r for r in map(self.live.get, wanted) if r and r.history >= r.prompt_length]
        victims: list[str] = []
        while len(self.live) > 1 and not self._fit([r for r in decoding if r.id in self.live]):
            victims += map(self.preempt, self.victims(decoding))
        staying = {name: count for name, count in wanted.items() if name not in victims}
        return replace(super().reserve(staying), preempted=victims)

    def victims(self, decoding: list[Request]) -> list[Request]:
        """Whom to preempt next, if these requests do not all fit."""
        return list(self.live.values())[-1:]

    def preempt(self, victim: Request) -> str:
        name = str(victim.id)
        self.release(name, "preempted")
        request = self._admitted[name]
        generated = len(victim.tokens) - len(request.tokens)
        left = request.max_tokens and request.max_tokens - generated
        self._queued[name] = replace(request, tokens=victim.tokens.tolist(), max_tokens=left)
        return name

    def _fit(self, decoding: Sequence[Request]) -> bool:
        pages = [self.pages_wanted(r, len(r.tokens), loading=False) for r in decoding]
        return all(sum(n[g.index] for n in pages) <= g.pool.available for g in self.groups)


class CountsTokens(Preempts):
    """Counts the tokens of first hits, and no blocks."""

    declares: ClassVar = {**Preempts.declares, "counters": ["new_hit_tokens"]}

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self._uncounted: set[RequestId] = set()
        self._hits = 0

    def admit(self, request: protocol.Request) -> int | protocol.Admission:
        self.expect_a_hit(request.id)
        return super().admit(request)

    def expect_a_hit(self, request: str) -> None:
        self._uncounted.add(request)

    def computed(self, granted: Mapping[str, range]) -> None:
        self._hits += sum(span.start for name, span in granted.items() if name in self._uncounted)
        self._uncounted -= granted.keys()
        super().computed(granted)

    def take_stats(self) -> protocol.Stats:
        hits, self._hits = self._hits, 0
        return protocol.Stats(new_hit_tokens=hits)


class SharesLoads(Hooked):
    """A request shares the pages that another loads in the same step, and falls with them."""

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self._queued: set[Request] = set()
        self._owners: dict[Request, Request] = {}

    def layout(self) -> protocol.Layout:
        layout = super().layout()
        if not self.link:
            return layout
        return replace(layout, traits=replace(layout.traits, publishes="reserved"))

    def admit(self, request: protocol.Request) -> int | protocol.Admission:
        answer = super().admit(request)
        if answer != 0 or request.conversation or not self._loaders(self.live[request.id]):
            return answer
        self._queued.add(self.live[request.id])
        return protocol.Admission.QUEUED

    def grant(self, request: Request, count: int) -> range | None:
        if request not in self._queued:
            return super().grant(request, count)
        self.look_up_again(request)
        owners = [o for o in self._loaders(request) if o.reserved > o.external > request.history]
        for owner in owners[:1]:
            self.start_from(request, owner.external, owner.table.up_to(owner.external))
        if span := super().grant(request, count):
            self._queued.remove(request)
            if owners:
                self._owners[request] = owners[0]
        else:
            self.start_from(request, 0, request.table.up_to(0))
        return span

    def advance(self, request: Request, history: int) -> None:
        owner = self._owners.pop(request, None)
        has_failed = owner is not None and not owner.totals
        if not (has_failed and self.roll_back(request)):
            super().advance(request, history)

    def roll_back(self, sharer: Request) -> bool:
        if self.link:
            self.link.forget(sharer)
        self.look_up_again(sharer)
        return True

    def _loaders(self, request: Request) -> list[Request]:
        """The requests without a local hit whose loads are a prefix of this one's prompt."""
        return [
            other
            for other in self.live.values()
            if 0 < other.external < len(request.tokens)
            and not (other.history or other.external % self.block or self.policy.min_snapshot)
            and (other.scope, other.key(other.external))
            == (request.scope, request.key(other.external))
        ]
