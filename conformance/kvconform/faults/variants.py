"""Valid managers that differ from kvref. Each must pass, and some are the bases of faults."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import ClassVar

from kvconform import protocol
from kvconform.faults.bases import Deduplicating, Evicting, Publishing, held
from kvconform.faults.hooks import Hooked, divert, queued
from kvconform.faults.private import WithoutReuse, WithRings
from kvconform.faults.registry import PLAIN, Variant
from kvconform.faults.slow_store import LOADS_SLOWLY
from kvconform.faults.unpaged import WITHOUT_PAGES
from kvconform.faults.upstream import NOT_UPSTREAM, LikeUpstream
from kvconform.protocol import Capability, Layout
from kvref.cache import Growth
from kvref.eviction import EvictionQueue
from kvref.group import Group
from kvref.pages import Pages
from kvref.request import Request, RequestId


class PublishesOnReserve(Publishing):
    """Indexes a chunk's whole blocks as soon as they have pages, for those who share its step."""

    declares: ClassVar = {"publishes": "reserved"}

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self._found: dict[Request, int] = {}
        """How many of its blocks the index had already, which a revert must leave there."""

    def grant(self, request: Request, count: int) -> range | None:
        span = super().grant(request, count)
        if span and self.commits_each_chunk and not self.setup.connector:
            whole = min(span.stop, request.prompt_length) // self.block * self.block
            # A whole block supersedes the tail that was hit, and a revert could not restore it.
            if whole > request.committed and not request.committed % self.block:
                self._found[request] = self.indexed(request, whole).shape[1]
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
            new = range(max(blocks.start, self._found.get(request, 0)), blocks.stop)
            for group in self.groups:
                self.unindex(group, held(request, group, new))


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
        victims = []
        while len(self.live) > 1 and not self._fit([r for r in decoding if r.id in self.live]):
            victims.append(self.preempt(list(self.live.values())[-1]))
        staying = {name: count for name, count in wanted.items() if name not in victims}
        return replace(super().reserve(staying), preempted=victims)

    def preempt(self, victim: Request) -> str:
        name = str(victim.id)
        self.release(name, "preempted")
        self._queued[name] = replace(self._admitted[name], tokens=victim.tokens.tolist())
        return name

    def _fit(self, decoding: Sequence[Request]) -> bool:
        pages = [self.pages_wanted(r, len(r.tokens), loading=False) for r in decoding]
        return all(sum(n[g.index] for n in pages) <= g.pool.available for g in self.groups)


class Swaps(Hooked):
    """When a request finds no room, another that is idle is moved to a lower tier."""

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        step = super().reserve(wanted)
        is_short = self.groups[0].pool.device.below and wanted.keys() - step.granted.keys()
        is_full = not (self.link or any(group.pool.available for group in self.groups))
        idle = (r for r in self.live.values() if r.resident and r.totals and not r.drafts)
        victims = [str(r.id) for r in idle if r.reserved == r.history][: bool(is_short and is_full)]
        for name in victims:
            self.suspend(name)
        return replace(step, suspended=victims)


class LikeUpstreamQueued(LooksUpWhenScheduled, LikeUpstream):
    """Looks up in `reserve`, as upstream's scheduler does."""

    def begin_turn_again(self, request: Request) -> None:
        """Each attempt admits it anew."""


class PublishesAfterPrefill(Hooked):
    """Commits nothing until a prompt's last chunk has run."""

    declares: ClassVar = {"publishes": "prefilled", "retention": "unspecified"}

    def commit_end(self, request: Request, *, closing: bool) -> int:
        is_early = request.history < request.prompt_length
        return 0 if is_early else super().commit_end(request, closing=closing)


class RecomputesInPlace(Hooked):
    """Has no partial reuse. A prompt that is wholly cached writes its last token where it lies."""

    declares: ClassVar = {"recomputes_in_place": True}

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self.stop_matching_inside_blocks()

    def look_up(self, request: Request) -> int:
        branch, length = super().look_up(request), len(request.tokens)
        table = self.indexed(request, length)
        if table.shape[1] * self.block == length and self.block > 1:
            self.start_from(request, length - 1, table)
            request.committed = length
        return branch


class EvictsLeaves(Evicting):
    """Gives up the whole leaf in which its oldest idle page lies."""

    declares: ClassVar = {"eviction": "leaf_lru"}

    def evict(self, group: Group, pages: Pages) -> None:
        leaf = self.leaf_of(group, int(pages[0]))
        super().evict(group, leaf[group.pool.locks[leaf] == 0])


class HoldsSparePages(Hooked):
    """Each request that has run holds pages for lookahead, which it never writes."""

    spare_pages = 2

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self._spares: dict[Request, list[Pages]] = {}

    def layout(self) -> Layout:
        layout = super().layout()
        return replace(layout, traits=replace(layout.traits, spare_pages=self.spare_pages))

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        if request not in self._spares:
            wanted = self.pages_wanted(request, length, loading=loading)
            if any(g.pool.available < self.spare_pages + wanted[g.index] for g in self.groups):
                return None
            self._spares[request] = [g.pool.allocate(self.spare_pages) for g in self.groups]
        return super().allocate(request, length, loading=loading)

    def release(self, request: str, reason: protocol.Reason) -> None:
        for group, pages in zip(
            self.groups, self._spares.pop(self.live[request], []), strict=False
        ):
            group.pool.unlock(pages)
        super().release(request, reason)


class WithoutPolicies(Hooked):
    """Promises nothing about where windows and states stay reusable."""

    declares: ClassVar = {"retention": "unspecified"}


class SnapshotsReplies(WithoutPolicies):
    """Also keeps the state at each block boundary at which a reply comes to stand."""

    declares: ClassVar = {**WithoutPolicies.declares, "reuses_generated": True}

    def commit_end(self, request: Request, *, closing: bool) -> int:
        end = request.history
        is_due = end > request.prompt_length and not (end % self.block or request.drafts)
        has_state = self.states and self.reuses
        return end if is_due and has_state else super().commit_end(request, closing=closing)

    def fast_path_end(self, request: Request) -> int:
        return 0 if self.states else super().fast_path_end(request)


class ClearsStates(Hooked):
    """Lists a zeroing of the state page for each step from position 0."""

    declares: ClassVar = {"clears_states": True}

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        step = super().reserve(wanted)
        zeroings = [
            protocol.Copy(None, int(self.slots(name, g.index, span[-1], span.stop)[0]), 1, g.index)
            for name, span in step.granted.items()
            for g in (self.states if self.begins_anew(name, span) else ())
        ]
        return replace(step, copies=[*step.copies, *zeroings])

    def begins_anew(self, request: str, span: range) -> bool:
        return span.start == 0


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


class DeclaresLittle(Hooked):
    """Names no order of eviction and no list of quirks, as an adapter does by default."""

    declares: ClassVar = {"eviction": "unspecified", "quirks": None}


class SharesLoads(Hooked):
    """A request shares the pages that another loads in the same step, and falls with them."""

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self._queued: set[Request] = set()
        self._owners: dict[Request, Request] = {}

    def layout(self) -> Layout:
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


class EvictsAtRandom(Hooked):
    """Takes any idle page, in every tier, and declares no order of eviction."""

    declares: ClassVar = {"eviction": "unspecified"}

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self._random = Random(0)
        for tier in (tier for group in self.groups for tier in group.pool.tiers):
            divert(tier.idle.peek, partial(self._any_pages, tier.idle))

    def _any_pages(self, queue: EvictionQueue, count: int) -> Pages:
        pages = queued(queue)
        return pages[self._random.sample(range(len(pages)), min(count, len(pages)))]


_ALL_BUT_LAYER_KINDS = frozenset(Capability) - {
    Capability.WINDOW,
    Capability.SINKS,
    Capability.RECURRENT,
    Capability.COMPRESSED,
}
_NOT_QUEUED = frozenset(
    {Capability.CONNECTOR, Capability.CONNECTOR_MIXES, Capability.DISAGGREGATED, Capability.SUSPEND}
)
_ALL_BUT_PLAIN_REUSE = frozenset(Capability) - {
    Capability.REUSE,
    Capability.ENABLE_BLOCK_REUSE,
    Capability.LORA,
    Capability.SALT,
    Capability.MEDIA,
}
_OF_PARTIAL_REUSE = {Capability.PARTIAL_REUSE, Capability.ENABLE_PARTIAL_REUSE}
_OF_DRAFTS = {Capability.DRAFTS, Capability.TREE_DRAFTS, Capability.RECURRENT_DRAFTS}
_OF_POLICIES = {Capability.POLICIES, Capability.CONVERSATIONS, Capability.BRANCH_SNAPSHOTS}

PUBLISHES_ON_RESERVE = Variant("publishes-on-reserve", PublishesOnReserve)
LOOKS_UP_WHEN_SCHEDULED = Variant("looks-up-when-scheduled", LooksUpWhenScheduled, _NOT_QUEUED)
PREEMPTS = Variant(
    "preempts",
    Preempts,
    _NOT_QUEUED.union(
        _OF_POLICIES, _OF_DRAFTS, [Capability.FORK, Capability.RUN_AHEAD, Capability.STATS]
    ),
)
DECLARES_LITTLE = Variant("declares-little", DeclaresLittle, frozenset({Capability.PRIORITIES}))
WITHOUT_POLICIES = Variant("without-policies", WithoutPolicies, frozenset(_OF_POLICIES))
SNAPSHOTS_REPLIES = Variant("snapshots-replies", SnapshotsReplies, frozenset(_OF_POLICIES))
CLEARS_STATES = Variant("clears-states", ClearsStates)
COUNTS_TOKENS = Variant(
    "counts-tokens", CountsTokens, PREEMPTS.lacks - {Capability.STATS} | {Capability.REVERT}
)
SHARES_LOADS = Variant(
    "shares-loads",
    SharesLoads,
    frozenset({Capability.CONNECTOR_MIXES, Capability.REVERT, Capability.RUN_AHEAD}),
)

VARIANTS = {
    variant.id: variant
    for variant in (
        PLAIN,
        PUBLISHES_ON_RESERVE,
        LOOKS_UP_WHEN_SCHEDULED,
        PREEMPTS,
        DECLARES_LITTLE,
        WITHOUT_POLICIES,
        SNAPSHOTS_REPLIES,
        CLEARS_STATES,
        COUNTS_TOKENS,
        SHARES_LOADS,
        LOADS_SLOWLY,
        WITHOUT_PAGES,
        Variant("without-reuse", WithoutReuse, _ALL_BUT_LAYER_KINDS),
        Variant("with-rings", WithRings, _ALL_BUT_LAYER_KINDS),
        Variant("swaps", Swaps),
        Variant("deduplicates", Deduplicating),
        Variant("evicts-at-random", EvictsAtRandom, frozenset({Capability.PRIORITIES})),
        Variant("publishes-after-prefill", PublishesAfterPrefill, frozenset(_OF_POLICIES)),
        Variant("recomputes-in-place", RecomputesInPlace, _ALL_BUT_PLAIN_REUSE),
        Variant("evicts-leaves", EvictsLeaves, _ALL_BUT_PLAIN_REUSE - _OF_PARTIAL_REUSE),
        Variant("holds-spare-pages", HoldsSparePages, frozenset({Capability.SUSPEND})),
        Variant("like-upstream", LikeUpstream, NOT_UPSTREAM),
        Variant("like-upstream-queued", LikeUpstreamQueued, NOT_UPSTREAM | _NOT_QUEUED),
    )
}
