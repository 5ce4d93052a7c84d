"""Mistakes in who holds a cached page."""

from collections.abc import Hashable
from typing import Any, ClassVar

from kvconform.faults.bases import Misconfigured, are_duplicates, held
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvconform.protocol import Reason, Setup
from kvref.pages import NO_PAGE, Pages, present
from kvref.request import Request


@fault(
    "K7",
    "KV-1",
    "evicted_prefix_is_computed_and_cached_again[block=4,lost=all,policy=per_request]",
    "vllm#4764",
)
class RecycledPageStaysIndexed(Hooked):
    """An evicted page keeps its entry in the index."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        for group in self.groups:
            group.pool.on_evict = group.pool.withdraw


@fault("W4", "KV-1", "abort_between_any_two_steps[block=4,steps=1,evicted=on]", "sglang#38319")
class AbortFreesIndexedPages(Hooked):
    """An abort between two chunks frees pages that stay in the index."""

    def release(self, request: str, reason: Reason) -> None:
        live, pool = self.live[request], self.groups[0].pool
        pages = held(live, self.groups[0])
        super().release(request, reason)
        if reason == "aborted" and live.history < live.prompt_length:
            pool.withdraw(pages[pool.cached[pages] & (pool.locks[pages] == 0)])


@fault(
    "release-ignores-sharers",
    "KV-2",
    "shared_prefix_outlives_either_owner[block=4,leaver=bob,policy=per_request]",
)
class ReleaseIgnoresSharers(Hooked):
    """The first sharer to end lets go of a page for all."""

    def release(self, request: str, reason: Reason) -> None:
        for group in self.groups:
            group.pool.locks[held(self.live[request], group)] = 1
        super().release(request, reason)


@fault("reference-count-has-8-bits", "KV-2", "hundreds_share_one_prefix[block=1]")
class ReferenceCountHasEightBits(Hooked):
    """A page's reference count wraps round at 256."""

    def release(self, request: str, reason: Reason) -> None:
        self.groups[0].pool.locks[:] %= 256
        super().release(request, reason)


@fault(
    "hit-is-copied",
    "REUSE-5",
    "shared_prefix_outlives_either_owner[block=4,leaver=bob,policy=per_request]",
)
class HitIsCopied(Hooked):
    """Each request gets private copies of the blocks that it hits."""

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        pool = self.groups[0].pool
        cells = request.table.pages[0, : request.history // self.block]
        if len(self.groups) == 1 and NO_PAGE not in cells and 0 < len(cells) <= pool.available:
            shared = cells.copy()
            cells[:] = pool.duplicate(shared)
            pool.unlock(shared)
        return branch


@fault("merge-takes-no-reference", "KV-2", "twins_overtake_each_other[block=4,partial=on]")
class MergeTakesNoReference(Hooked):
    """A request that computed a duplicate is switched to the cached page, with no reference."""

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        super().commit(request, end, copy_tail=copy_tail)
        theirs = self.indexed(request, end)[0]
        ours = request.table.pages[0, : len(theirs)]
        duplicate = are_duplicates(ours, theirs)
        if duplicate.any():
            self.groups[0].pool.unlock(ours[duplicate])
            ours[duplicate] = theirs[duplicate]


@fault("hit-is-held-late", "KV-1", "hit_is_held_until_its_request_runs[block=4,partial=on]")
class HitIsHeldLate(Hooked):
    """The pages of a hit can be evicted until the request's first grant."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._loose: dict[Hashable, Pages] = {}

    def unheld(self, request: Request) -> Pages:
        return held(request, self.groups[0], range(request.history // self.block))

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        self._loose[request.id] = self.unheld(request)
        self.groups[0].pool.unlock(self._loose[request.id])
        return branch

    def grant(self, request: Request, count: int) -> range | None:
        self._hold(request.id)
        return super().grant(request, count)

    def release(self, request: str, reason: Reason) -> None:
        self._hold(request)
        super().release(request, reason)

    def _hold(self, request: Hashable) -> None:
        if (pages := self._loose.pop(request, None)) is not None:
            self.groups[0].pool.lock(pages)


@fault(
    "copy-source-is-held-late",
    "KV-1",
    "source_of_a_copy_survives_until_it_is_copied[block=4,policy=per_request]",
)
class CopySourceIsHeldLate(HitIsHeldLate):
    """A partly matched block can be evicted before it has been copied."""

    def unheld(self, request: Request) -> Pages:
        pages = held(request, self.groups[0])
        return pages[:0] if request.borrowed is None else pages[-1:]


@fault("reuse-switch-is-ignored", "REUSE-4", "reuse_can_be_turned_off[block=4,policy=per_request]")
class ReuseSwitchIsIgnored(Misconfigured):
    """Reuse is on, whatever `enable_block_reuse` says."""

    overrides: ClassVar[dict[str, Any]] = {"enable_block_reuse": True}


@fault(
    "state-hit-unlocks-earlier-windows",
    "PAGE-4",
    "live_sharers_at_every_depth_in_a_full_pool[shape=three-kinds,order=deeper]",
    "sglang#27038",
)
class StateHitUnlocksEarlierWindows(Hooked):
    """A hit that must evict to get a state page undoes its brief window lock back to the root,
    and so takes a lock from other requests on the window pages before its own window."""

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        if request.history and any(not group.pool.device.free for group in self.states):
            table = self.indexed(request, request.history)
            for group in self.windows:
                stale = group.stale(request.history)
                earlier = present(table[group.index, stale.start : stale.stop])
                group.pool.unlock(earlier[group.pool.locks[earlier] > 0])
        return branch
