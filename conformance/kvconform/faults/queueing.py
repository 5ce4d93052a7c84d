"""Valid managers that queue a request, and tell its hit only with its first grant."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from kvconform import protocol
from kvconform.adapters.kvref import values
from kvconform.faults.bases import has_run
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
            self.arrive(self._queued[name])
        reservation = super().reserve({name: n for name, n in wanted.items() if name in self.live})
        for name in arriving:
            if name in reservation.granted:
                del self._queued[name]
            elif name in self.live:
                super().release(name, "preempted")
        return reservation

    def arrive(self, request: protocol.Request) -> None:
        super().admit(request)

    def grant(self, request: Request, count: int) -> range | None:
        if request.id in self._queued and not request.history:
            self.look_up_again(request)
        return super().grant(request, count)

    def release(self, request: str, reason: protocol.Reason) -> None:
        if not self._queued.pop(request, None):
            super().release(request, reason)


class WaitsForPrefixes(LooksUpWhenScheduled):
    """A queued request waits while another in its batch computes a block that both have."""

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        running = [self.live[name] for name in wanted if name in self.live]
        waiting = [name for name in wanted if name in self._queued and self.waits(name, running)]
        return super().reserve({name: n for name, n in wanted.items() if name not in waiting})

    def waits(self, name: str, running: Sequence[Request]) -> bool:
        return any(self._computes_for(self._queued[name], other) for other in running)

    def _computes_for(self, queued: protocol.Request, other: Request) -> bool:
        scope, media = values.to_scope(queued.scope), values.to_media(queued.media)
        return self.backend.prefix_in_flight(other.id, scope, queued.tokens[:-1], media) > 0


class Preempts(LooksUpWhenScheduled):
    """When a reply or the batch's first request finds no room, the youngest is queued again."""

    declares: ClassVar = {"retention": "unspecified", "makes_room": True}

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self._admitted: dict[str, protocol.Request] = {}

    def admit(self, request: protocol.Request) -> int | protocol.Admission:
        self._admitted[request.id] = request
        return super().admit(request)

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        running = [self.live[name] for name in wanted if name in self.live]
        urgent = [r for r in running if r is running[0] or r.history >= r.prompt_length]
        victims: list[str] = []
        while len(self.live) > 1 and not self.has_room_for(urgent, wanted):
            victims += map(self.preempt, self.victims(urgent))
        staying = {name: count for name, count in wanted.items() if name not in victims}
        return replace(super().reserve(staying), preempted=victims)

    def arrive(self, request: protocol.Request) -> None:
        """A request holds no hit until its turn, as those before it may need these pages."""
        super().arrive(request)
        arrived = self.live.get(request.id)
        # A block that it has taken over has left the cache, and would not be found again.
        if arrived and (arrived.borrowed is not None or not arrived.history % self.block):
            self.drop_hit(arrived)

    def victims(self, urgent: list[Request]) -> list[Request]:
        """Whom to preempt next, if these requests do not all fit."""
        return [self.live[name] for name in self._admitted if name in self.live][-1:]

    def preempt(self, victim: Request) -> str:
        name = str(victim.id)
        self.release(name, "preempted")
        request = self._admitted[name]
        generated = len(victim.tokens) - len(request.tokens)
        left = request.max_tokens and request.max_tokens - generated
        self._queued[name] = replace(request, tokens=victim.tokens.tolist(), max_tokens=left)
        return name

    def has_room_for(self, urgent: Sequence[Request], wanted: Mapping[str, int]) -> bool:
        ends = {r: r.history + wanted[str(r.id)] for r in urgent if r.id in self.live}
        pages = [
            self.pages_wanted(r, min(n, len(r.tokens)), loading=False) for r, n in ends.items()
        ]
        return all(sum(n[g.index] for n in pages) <= g.pool.available for g in self.groups)


class CountsTokens(Preempts):
    """Counts no blocks, only the tokens that a request hits before any preemption."""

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
    """A request shares the pages that another loads in its step, and starts again if that fails."""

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
            self.drop_hit(request)
        return span

    def advance(self, request: Request, history: int) -> None:
        owner = self._owners.pop(request, None)
        has_failed = owner is not None and not has_run(owner)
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
