"""Managers that go wrong when pages move between the device and the tiers below it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kvconform import protocol
from kvconform.faults.bases import (
    cached_on_device,
    free_again,
    held,
    is_waiting_with_a_hit,
    on_device,
)
from kvconform.faults.hooks import Hooked, Tiered, places_in_line, put_back
from kvconform.faults.registry import fault
from kvconform.protocol import Admission, Reservation, Setup
from kvref.cache import Growth
from kvref.group import Group
from kvref.pages import NO_PAGE, Pages, present
from kvref.request import Request, RequestId
from kvref.retention import DEFAULT_PRIORITY


@fault(
    "X2",
    "KV-1",
    "frames_change_hands_within_one_step[host=2,disk=0,partial=on]",
    "TensorRT-LLM#8813, TensorRT-LLM#9056",
)
class TransfersAreNotOrdered(Hooked):
    """Pages come up to the device before those whose physical blocks they take have gone down."""

    def reserve(self, wanted: Mapping[str, int]) -> Reservation:
        reservation = super().reserve(wanted)
        copies = sorted(reservation.copies, key=lambda copy: (copy.target_pool or 0) > copy.pool)
        return replace(reservation, copies=copies)


@fault(
    "E6",
    "CALL-1",
    "frames_change_hands_within_one_step[host=2,disk=0,partial=on]",
    "TensorRT-LLM#12878, TensorRT-LLM#13029",
)
class OnboardingEvictsAPromisedHit(Hooked):
    """In a batch, a hit in a lower tier is not held until its request's turn has come."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._pool = self.groups[0].pool
        self._promised: dict[Request, tuple[Pages, NDArray[np.int32]]] = {}

    def reserve(self, wanted: Mapping[str, int]) -> Reservation:
        for request in [self.live[name] for name in wanted][1:]:
            pages = request.table.off_device()[0]
            pages = pages[self._pool.cached[pages]]
            self._promised[request] = pages, self._pool.generations[pages]
            self._pool.unlock(pages)
        return super().reserve(wanted)

    def grant(self, request: Request, count: int) -> range | None:
        if request in self._promised:
            pages, generations = self._promised.pop(request)
            if (self._pool.generations[pages] != generations).any():
                raise LookupError(f"the hit of {request.id} is no longer cached")
            self._pool.lock(pages)
        return super().grant(request, count)


@fault("X8", "PAGE-3", "two_requests_bring_up_one_prefix[host=64]", "LMCache#1034, LMCache#1254")
class OnlyALoadUnpins(Hooked):
    """Each lookup pins what it finds in a lower tier, and only loading it takes the pin away."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._pins: dict[Request, Pages] = {}

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        self._pins[request] = request.table.off_device()[0]
        self.groups[0].pool.lock(self._pins[request])
        return branch

    def grant(self, request: Request, count: int) -> range | None:
        if (span := super().grant(request, count)) and request in self._pins:
            self.groups[0].pool.unlock(self._pins.pop(request))
        return span


@fault(
    "duplicate-adopts-a-copy-below",
    "PAGE-1",
    "prefix_is_recomputed_while_its_copy_lies_below[host=64]",
)
class DuplicateAdoptsACopyBelow(Hooked):
    """A request that has computed a cached block again switches to it, wherever it lies."""

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        pool, row = self.groups[0].pool, request.table.pages[0]
        cached = self.indexed(request, end)[0]
        below = np.flatnonzero((cached != NO_PAGE) & (pool.physical[cached] >= pool.size))
        below = below[row[below] != NO_PAGE]
        pool.lock(cached[below])
        pool.unlock(row[below])
        row[below] = cached[below]
        super().commit(request, end, copy_tail=copy_tail)


@fault("lower-tier-ignores-the-salt", "TIER-2", "lower_tier_keeps_caches_apart[field=salt,host=96]")
class LowerTierIgnoresTheSalt(Hooked):
    """A salted request that misses takes an unsalted prefix that lies in a lower tier."""

    def look_up(self, request: Request) -> int:
        scope, pool = request.scope, self.groups[0].pool
        request.scope = scope._replace(salt=None)
        found = self.indexed(request, len(request.tokens) - 1)[0]
        if not len(found) or len(pool.off_device(found)) < len(found):
            request.scope = scope
        return super().look_up(request)


@fault("suspend-does-nothing", "TIER-4", "suspended_request_makes_room_and_resumes[disk=32,edge=1]")
class SuspendDoesNothing(Hooked):
    """A suspended request keeps its pages on the device."""

    def suspend(self, request: str) -> None:
        """The request is merely left out of the next batches."""


@fault(
    "suspend-moves-shared-pages",
    "PAGE-1",
    "suspended_request_shares_its_prefix[host=32,then=resume]",
)
class SuspendMovesSharedPages(Hooked):
    """A suspended request takes down with it the pages that a running one shares."""

    def suspend(self, request: str) -> None:
        super().suspend(request)
        pool, pages = self.groups[0].pool, held(self.live[request], self.groups[0])
        shared = on_device(pool, pages)
        if (host := pool.device.below) and 0 < len(shared) <= host.available:
            pool.move(shared, host)


@fault(
    "priority-is-ignored", "TIER-5", "low_priority_goes_first_whatever_its_age[block=4,order=210]"
)
class PriorityIsIgnored(Hooked):
    """Every request has the default priority."""

    def admit(self, request: protocol.Request) -> int | Admission:
        return super().admit(replace(request, priority=DEFAULT_PRIORITY))


@fault("G5", "TIER-6", "reset_empties_every_tier[host=0,disk=32,shape=llama]", "vllm#57727")
class ResetClearsOnlyTheDevice(Hooked):
    """A reset forgets what the device holds, and leaves the lower tiers as they are."""

    def clear(self) -> None:
        for group in self.groups:
            self.unindex(group, cached_on_device(group.pool))


@fault(
    "revived-blocks-are-also-freed",
    "KV-2",
    "prefix_is_recomputed_while_its_copy_lies_below[host=64]",
    "sglang-jax#1618",
)
class RevivedBlocksAreAlsoFreed(Hooked):
    """With one group, a request that recomputes a block which is cached only in a lower tier gives
    its page to the index, and that page is then freed as if it were a duplicate."""

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        group = self.groups[0]
        cold = group.pool.off_device(present(self.indexed(request, end)[0]))
        super().commit(request, end, copy_tail=copy_tail)
        if len(self.groups) == 1:
            free_again(group, on_device(group.pool, cold))


@fault(
    "load-back-leaves-host-pages-evictable",
    "CALL-1",
    "frames_change_hands_within_one_step[host=2,disk=0,partial=on]",
    "sglang#27631",
)
class LoadBackLeavesHostPagesEvictable(Tiered):
    """The host pages of a hit are not protected while the device makes room for them, so the
    offloads that this causes can evict them, and the load then crashes."""

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        if not request.resident and is_waiting_with_a_hit(request):
            wanted = self.pages_wanted(request, length, loading=loading)
            whole = range(request.history // self.block)
            for group, fresh in zip(self.groups, wanted, strict=True):
                pool = group.pool
                cold = pool.off_device(held(request, group, whole))
                if len(cold) and pool.cached[cold].all() and pool.available >= len(cold) + fresh:
                    pool.unlock(cold)
                    self.make_room(pool, pool.device, len(cold))
                    if not pool.cached[cold].all():
                        raise TypeError("a block to load has no host page")
                    pool.lock(cold)
        return super().allocate(request, length, loading=loading)


@fault(
    "offloaded-hit-is-not-pinned",
    "CALL-1",
    "frames_change_hands_within_one_step[host=2,disk=0,partial=off]",
    "vllm#39702",
)
class OffloadedHitNotPinned(Hooked):
    """The part of a hit that lies in a lower tier is neither held nor renewed until the request's
    first allocation, which takes for granted that it is still there."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._loose: dict[RequestId, list[tuple[Group, Pages, Pages, NDArray[np.int32]]]] = {}

    def look_up(self, request: Request) -> int:
        places = [[places_in_line(tier.idle) for tier in g.pool.tiers[1:]] for g in self.groups]
        branch = super().look_up(request)
        loose = self._loose[request.id] = []
        for group, row in request.table.rows():
            pool = group.pool
            for tier, before in zip(pool.tiers[1:], places[group.index], strict=True):
                blocks = np.flatnonzero((row != NO_PAGE) & (before[row] > 0) & pool.cached[row])
                pages = row[blocks]
                pool.locks[pages] -= 1
                put_back(tier.idle, pages, before)
                row[blocks] = NO_PAGE
                loose.append((group, blocks, pages, pool.generations[pages]))
        return branch

    def grant(self, request: Request, count: int) -> range | None:
        for group, blocks, pages, generations in self._loose.pop(request.id, ()):
            if (group.pool.generations[pages] != generations).any():
                raise AssertionError(f"the hit of {request.id} is no longer cached")
            group.pool.lock(pages)
            request.table.pages[group.index, blocks] = pages
        return super().grant(request, count)
