"""Lawful managers that differ from kvref, for the faults that kvref's own ways rule out."""

from collections.abc import Mapping
from dataclasses import replace

from kvconform import protocol
from kvconform.faults.bases import Publishing, held
from kvconform.faults.registry import PLAIN, Variant
from kvconform.faults.seams import Hooked
from kvconform.protocol import Capability, Layout
from kvref.request import Request


class PublishesOnReserve(Publishing):
    """Indexes a chunk's whole blocks as soon as they have pages, for those who share its step."""

    def layout(self) -> Layout:
        layout = super().layout()
        return replace(layout, traits=replace(layout.traits, publishes="reserved"))

    def grant(self, request: Request, count: int) -> range | None:
        span = super().grant(request, count)
        if span and self.commits_each_chunk and not self.setup.connector:
            whole = min(span.stop, request.prompt_length) // self.block * self.block
            # A whole block supersedes the tail that was hit, and a revert could not restore it.
            if whole > request.committed and not request.committed % self.block:
                self.commit(request, whole, copy_tail=False)
        return span

    def revert(self, granted: Mapping[str, range]) -> None:
        for name, span in granted.items():
            self.unpublish(self.live[name], span.start)
        super().revert(granted)

    def unpublish(self, request: Request, length: int) -> None:
        if request.committed > length:
            blocks = range(length // self.block, request.committed // self.block)
            request.committed = blocks.start * self.block
            for group in self.groups:
                self.unindex(group, held(request, group, blocks))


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


class WithoutPolicies(Hooked):
    """Promises nothing about where windows and states stay reusable."""

    def layout(self) -> Layout:
        layout = super().layout()
        return replace(layout, traits=replace(layout.traits, retention="unspecified"))


_OF_POLICIES = {Capability.POLICIES, Capability.CONVERSATIONS, Capability.BRANCH_SNAPSHOTS}

PUBLISHES_ON_RESERVE = Variant("publishes-on-reserve", PublishesOnReserve)
LOOKS_UP_WHEN_SCHEDULED = Variant(
    "looks-up-when-scheduled",
    LooksUpWhenScheduled,
    frozenset(
        {
            Capability.CONNECTOR,
            Capability.CONNECTOR_MIXES,
            Capability.SUSPEND,
        }
    ),
)
WITHOUT_POLICIES = Variant("without-policies", WithoutPolicies, frozenset(_OF_POLICIES))

VARIANTS = {
    variant.id: variant
    for variant in (
        PLAIN,
        PUBLISHES_ON_RESERVE,
        LOOKS_UP_WHEN_SCHEDULED,
        WITHOUT_POLICIES,
    )
}
