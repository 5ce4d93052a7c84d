"""Valid managers that differ from kvref. Each must pass, and some are the bases of faults."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from random import Random
from typing import ClassVar

from kvconform import protocol
from kvconform.faults import traits
from kvconform.faults.bases import Deduplicating, Evicting, Publishing, has_run, held
from kvconform.faults.hooks import Hooked, divert, queued
from kvconform.faults.mixes import mix
from kvconform.faults.queueing import (
    CountsTokens,
    LooksUpWhenScheduled,
    Preempts,
    SharesLoads,
    WaitsForPrefixes,
)
from kvconform.faults.registry import PLAIN, Variant
from kvconform.faults.slow_store import LOADS_SLOWLY
from kvconform.faults.unpaged import WITHOUT_PAGES
from kvconform.faults.upstream import (
    NEWER,
    NOT_UPSTREAM,
    LikeNewerUpstream,
    LikeNewerUpstreamQueued,
    LikeOlderUpstream,
    LikeUpstreamQueued,
)
from kvconform.faults.without_reuse import WithoutReuse, WithRings
from kvconform.protocol import Capability
from kvref.cache import Growth
from kvref.eviction import EvictionQueue
from kvref.group import Group
from kvref.pages import Pages
from kvref.request import Request


class PublishesOnReserve(Publishing):
    """Indexes a chunk's whole blocks as soon as they have pages, for those who share its step."""

    declares: ClassVar = {"publishes": "reserved"}

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self._published: dict[Request, range] = {}
        """The blocks that each request's latest grant has indexed."""

    def grant(self, request: Request, count: int) -> range | None:
        span = super().grant(request, count)
        self._published[request] = range(0)
        if span and self.commits_each_chunk and not (self.setup.connector or self.setup.store):
            committed = request.committed
            whole = min(span.stop, request.prompt_length, request.keyed) // self.block * self.block
            # A new block replaces an idle copy or a tail of it, which a revert could not restore.
            is_new = self.known_length(request, whole) == committed and not committed % self.block
            if whole > committed == span.start // self.block * self.block and is_new:
                self._published[request] = range(committed // self.block, whole // self.block)
                self.commit(request, whole, copy_tail=False)
        return span

    def advance(self, request: Request, history: int) -> None:
        self._published.pop(request, None)
        super().advance(request, history)

    def revert(self, granted: Mapping[str, range]) -> None:
        for name in granted:
            self.unpublish(self.live[name])
        super().revert(granted)

    def unpublish(self, request: Request) -> None:
        if blocks := self._published.pop(request, None):
            request.committed = blocks.start * self.block
            for group in self.groups:
                self.unindex(group, held(request, group, blocks))


class Swaps(Hooked):
    """When a request finds no room, another that is idle is moved to a lower tier."""

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        step = super().reserve(wanted)
        is_short = self.groups[0].pool.device.below and wanted.keys() - step.granted.keys()
        is_full = not (self.link or any(group.pool.available for group in self.groups))
        idle = (r for r in self.live.values() if r.resident and has_run(r) and not r.drafts)
        settled = [str(r.id) for r in idle if r.reserved == r.history]
        victims = settled[:1] if is_short and is_full else []
        for name in victims:
            self.suspend(name)
        return replace(step, suspended=victims)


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
        branch = super().look_up(request)
        length = len(request.tokens)
        table = self.indexed(request, length)
        if table.shape[1] * self.block == length and self.block > 1:
            self.start_from(request, length - 1, table)
            request.committed = length
        return branch


class RecomputesLastBlock(Hooked):
    """Gives up the last whole block of each match, as a manager with an EAGLE draft model does."""

    declares: ClassVar = {"recomputed_blocks": 1}

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        length = max(0, request.history // self.block - 1) * self.block
        self.start_from(request, length, self.indexed(request, length))
        return branch


class SkipsAhead(Hooked):
    """Before each chunk, a request skips the blocks that others have committed meanwhile."""

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self.stop_matching_inside_blocks()

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        skipped = []
        most_needed = sum(len(self.live[name].tokens) // self.block + 1 for name in wanted)
        for name in wanted:
            request = self.live[name]
            table = self.cached_prefix(request)
            length = table.shape[1] * self.block
            # Each request of the step must get its grant, as it cannot go back.
            has_room = self.groups[0].pool.available >= most_needed
            if has_run(request) and length > request.history and has_room:
                self.start_from(request, length, table)
                skipped.append(name)
        return replace(super().reserve(wanted), skipped=skipped)

    def cached_prefix(self, request: Request) -> Pages:
        return self.indexed(request, len(request.tokens) - 1)


class EvictsLeaves(Evicting):
    """Gives up the whole leaf in which its oldest idle page lies."""

    declares: ClassVar = {"eviction": "leaf_lru"}

    def evict(self, group: Group, pages: Pages) -> None:
        leaf = self.leaf_of(group, int(pages[0]))
        super().evict(group, leaf[group.pool.locks[leaf] == 0])


class HoldsSparePages(Hooked):
    """Each request that has run holds pages for lookahead, which it never writes."""

    declares: ClassVar = {"spare_pages": 2}

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self._spares: dict[Request, list[Pages]] = {}

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        if request not in self._spares:
            spare = self.declares["spare_pages"]
            wanted = self.pages_wanted(request, length, loading=loading)
            if any(g.pool.available < spare + wanted[g.index] for g in self.groups):
                return None
            self._spares[request] = [g.pool.allocate(spare) for g in self.groups]
        return super().allocate(request, length, loading=loading)

    def release(self, request: str, reason: protocol.Reason) -> None:
        spares = self._spares.pop(self.live[request], [])
        for group, pages in zip(self.groups, spares, strict=False):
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
        is_in_reply = request.prompt_length < end <= request.keyed
        is_due = is_in_reply and end % self.block == 0 and not request.drafts
        has_state = self.states and self.reuses
        return end if is_due and has_state else super().commit_end(request, closing=closing)


class ClearsStates(Hooked):
    """Lists a zeroing of the state page for each step from position 0."""

    declares: ClassVar = {"clears_states": True}

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        step = super().reserve(wanted)
        zeroings = [
            protocol.Copy(None, int(self.slots(name, g.index, span[-1], span.stop)[0]), 1, g.index)
            for name, span in step.granted.items()
            if self.begins_anew(name, span)
            for g in self.states
        ]
        return replace(step, copies=[*step.copies, *zeroings])

    def begins_anew(self, request: str, span: range) -> bool:
        return span.start == 0


class DeclaresLittle(Hooked):
    """Names no order of eviction, as an adapter does by default."""

    declares: ClassVar = {"eviction": "unspecified"}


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
    {
        Capability.CONNECTOR,
        Capability.CONNECTOR_MIXES,
        Capability.DISAGGREGATED,
        Capability.SUSPEND,
        Capability.CLOCK,
    }
)
_ALL_BUT_PLAIN_REUSE = frozenset(Capability) - {
    Capability.REUSE,
    Capability.ENABLE_BLOCK_REUSE,
    Capability.CACHED_PAGES,
    Capability.LORA,
    Capability.SALT,
    Capability.MEDIA,
}
_OF_PARTIAL_REUSE = {Capability.PARTIAL_REUSE, Capability.ENABLE_PARTIAL_REUSE}
_OF_DRAFTS = {Capability.DRAFTS, Capability.TREE_DRAFTS, Capability.RECURRENT_DRAFTS}
_OF_POLICIES = frozenset(
    {
        Capability.POLICIES,
        Capability.CONVERSATIONS,
        Capability.CLOSE_CONVERSATION,
        Capability.BRANCH_SNAPSHOTS,
        Capability.DROP_EXTENDED_TURNS,
        Capability.WINDOW_BRANCH_SNAPSHOTS,
    }
)
_OF_PRIORITIES = frozenset(
    {Capability.PRIORITIES, Capability.OFFLOAD_PRIORITY, Capability.RETENTION_RANGES}
)
_OF_STATES = {Capability.RECURRENT, Capability.RECURRENT_DRAFTS}


def _by_id(*variants: Variant) -> dict[str, Variant]:
    return {variant.id: variant for variant in variants}


PUBLISHES_ON_RESERVE = Variant("publishes-on-reserve", PublishesOnReserve)
LOOKS_UP_WHEN_SCHEDULED = Variant("looks-up-when-scheduled", LooksUpWhenScheduled, _NOT_QUEUED)
WAITS_FOR_PREFIXES = Variant("waits-for-prefixes", WaitsForPrefixes, _NOT_QUEUED)
PREEMPTS = Variant(
    "preempts",
    Preempts,
    _NOT_QUEUED.union(
        _OF_POLICIES, _OF_DRAFTS, [Capability.FORK, Capability.RUN_AHEAD, Capability.STATS]
    ),
)
DECLARES_LITTLE = Variant("declares-little", DeclaresLittle, _OF_PRIORITIES)
WITHOUT_POLICIES = Variant("without-policies", WithoutPolicies, _OF_POLICIES)
SNAPSHOTS_REPLIES = Variant("snapshots-replies", SnapshotsReplies, _OF_POLICIES)
CLEARS_STATES = Variant("clears-states", ClearsStates, frozenset({Capability.TENSORS}))
SKIPS_AHEAD = Variant("skips-ahead", SkipsAhead, _ALL_BUT_PLAIN_REUSE)
EVICTS_LEAVES = Variant("evicts-leaves", EvictsLeaves, _ALL_BUT_PLAIN_REUSE - _OF_PARTIAL_REUSE)
COUNTS_TOKENS = Variant(
    "counts-tokens", CountsTokens, PREEMPTS.lacks - {Capability.STATS} | {Capability.REVERT}
)
SHARES_LOADS = Variant(
    "shares-loads",
    SharesLoads,
    frozenset({Capability.CONNECTOR_MIXES, Capability.REVERT, Capability.RUN_AHEAD}),
)

RESERVES_MAX_TOKENS = Variant("reserves-max-tokens", traits.ReservesMaxTokens)

PARTS = _by_id(
    PUBLISHES_ON_RESERVE,
    LOOKS_UP_WHEN_SCHEDULED,
    PREEMPTS,
    DECLARES_LITTLE,
    SNAPSHOTS_REPLIES,
    CLEARS_STATES,
    COUNTS_TOKENS,
    SHARES_LOADS,
    SKIPS_AHEAD,
    RESERVES_MAX_TOKENS,
    Variant("swaps", Swaps),
    Variant("deduplicates", Deduplicating),
    Variant("evicts-at-random", EvictsAtRandom, _OF_PRIORITIES),
    Variant("publishes-after-prefill", PublishesAfterPrefill, _OF_POLICIES),
    Variant("recomputes-in-place", RecomputesInPlace, _ALL_BUT_PLAIN_REUSE),
    Variant("recomputes-last-block", RecomputesLastBlock, _ALL_BUT_PLAIN_REUSE),
    EVICTS_LEAVES,
    Variant("holds-spare-pages", HoldsSparePages, frozenset({Capability.SUSPEND})),
)
"""Variants that can be mixed with others, and are also run alone."""

TRAIT_PARTS = _by_id(
    Variant("publishes-when-finished", traits.PublishesWhenFinished, _OF_POLICIES),
    Variant("publishes-a-step-late", traits.PublishesAStepLate, _OF_POLICIES),
    Variant("keeps-prompt-ends", traits.KeepsWindowsOfPromptEnds, _OF_POLICIES | _OF_STATES),
    Variant("stops-at-forks", traits.StopsAtForks, _OF_POLICIES | _OF_STATES),
    Variant("drops-preempted", traits.DropsPreempted),
    Variant("keeps-windows", traits.KeepsWindows, frozenset({Capability.SUSPEND})),
    Variant("hits-whole-blocks", traits.HitsWholeBlocks),
    Variant("hits-whole-media", traits.HitsWholeMedia),
    Variant("limits-token-ids", traits.LimitsTokenIds),
    Variant("announces-copies", traits.AnnouncesCopies),
    Variant("stores-privately", traits.StoresPrivately, memory="tensors"),
    Variant("loads-whole-chunks", traits.LoadsWholeChunks, memory="tensors"),
)
"""Variants that are run only in mixes, as a whole run for each would take too long."""


def _mixed(name: str, *others: str, **declared: object) -> Variant:
    return mix(name, [TRAIT_PARTS[part] for part in (name, *others)], traits=declared)


VARIANTS = PARTS | _by_id(
    PLAIN,
    WITHOUT_POLICIES,
    WAITS_FOR_PREFIXES,
    LOADS_SLOWLY,
    WITHOUT_PAGES,
    Variant("without-reuse", WithoutReuse, _ALL_BUT_LAYER_KINDS),
    Variant("with-rings", WithRings, _ALL_BUT_LAYER_KINDS),
    Variant("like-upstream", LikeOlderUpstream, NOT_UPSTREAM | NEWER),
    Variant("like-newer-upstream", LikeNewerUpstream, NOT_UPSTREAM),
    Variant("like-newer-upstream-queued", LikeNewerUpstreamQueued, NOT_UPSTREAM | _NOT_QUEUED),
    Variant("like-upstream-queued", LikeUpstreamQueued, NOT_UPSTREAM | NEWER | _NOT_QUEUED),
    _mixed("publishes-when-finished", "drops-preempted", eviction="by_use"),
    _mixed("publishes-a-step-late", "keeps-windows", "announces-copies"),
    _mixed("keeps-prompt-ends", "stops-at-forks"),
    _mixed("hits-whole-blocks", "hits-whole-media", "limits-token-ids"),
    _mixed("stores-privately", "loads-whole-chunks"),
)
