"""Orders of eviction other than the declared one."""

from functools import partial
from itertools import count
from typing import ClassVar

import numpy as np

from kvconform import protocol
from kvconform.faults.bases import cached_on_device, held, on_device
from kvconform.faults.hooks import Hooked, divert
from kvconform.faults.registry import fault
from kvconform.faults.variants import EVICTS_LEAVES
from kvconform.protocol import Reason, Setup
from kvref.cache import Growth
from kvref.group import Group, blocks_for
from kvref.pages import NO_PAGE, PagePool, Pages, present
from kvref.request import Request


class Ranked(Hooked):
    """Evicts the idle pages of the lowest `rank` first."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._clock = count(1)
        shape = len(self.groups), max(group.pool.total for group in self.groups)
        self.first_committed, self.last_held, self.depth = np.zeros((3, *shape), np.int64)
        for group in self.groups:
            divert(group.pool.device.idle.peek, partial(self._victims, group))

    def rank(self, group: int, page: int) -> tuple[int, int]:
        return self.last_held[group, page], -self.depth[group, page]

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        private = [np.flatnonzero(~group.pool.cached) for group in self.groups]
        super().commit(request, end, copy_tail=copy_tail)
        now = next(self._clock)
        for group, pages in zip(self.groups, private, strict=True):
            new = pages[group.pool.cached[pages]]
            self.first_committed[group.index, new] = self.last_held[group.index, new] = now

    def release(self, request: str, reason: Reason) -> None:
        now = next(self._clock)
        for group, row in enumerate(self.live[request].table.pages):
            blocks = np.flatnonzero(row != NO_PAGE)
            self.last_held[group, row[blocks]], self.depth[group, row[blocks]] = now, blocks
        super().release(request, reason)

    def _victims(self, group: Group, count: int) -> Pages:
        pool = group.pool
        cached = cached_on_device(pool)
        idle = cached[pool.locks[cached] == 0]
        ranked = sorted(idle.tolist(), key=partial(self.rank, group.index))
        return np.array(ranked[:count], np.int64)


@fault("E1", "EVICT-3", "pages_with_nothing_reusable_go_first[block=4]", "vllm#42656")
class EmptyPagesQueueLast(Hooked):
    """A page that is released with nothing reusable waits behind the cached ones."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._never_used = self.groups[0].pool.size

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        pool = self.groups[0].pool
        if not self._never_used and pool.device.idle.length:
            pool.on_evict(pool.device.idle.peek(1))
        if growth := super().allocate(request, length, loading=loading):
            self._never_used = max(0, self._never_used - growth.pages[0])
        return growth


@fault("E2", "EVICT-1", "hit_renews_a_prefix[block=4]", "mlx-lm#1496")
class FirstInFirstOut(Ranked):
    """Pages leave in the order in which they were committed, whoever has used them since."""

    def rank(self, group: int, page: int) -> tuple[int, int]:
        return self.first_committed[group, page], -self.depth[group, page]


@fault(
    "E3",
    "EVICT-2",
    "prefix_shrinks_from_its_tail[block=4,chunk=block,kept=1]",
    "llm-d-inference-sim#704",
)
class HeadGoesFirst(Ranked):
    """The blocks of a prefix are of one age, and its first is evicted first."""

    def rank(self, group: int, page: int) -> tuple[int, int]:
        return self.last_held[group, page], self.depth[group, page]


@fault(
    "leaf-loses-its-head",
    "EVICT-2",
    "blocks_that_outlast_an_eviction_are_hit[block=4]",
    base=EVICTS_LEAVES,
)
class LeafLosesItsHead(HeadGoesFirst):
    """Says that it evicts whole leaves. It evicts their first blocks, and keeps the rest."""

    declares: ClassVar = {"eviction": "leaf_lru"}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.keep_blocks_after_an_evicted_one()


@fault("newest-goes-first", "EVICT-1", "oldest_release_goes_first[block=4,policy=per_request]")
class NewestGoesFirst(Ranked):
    """The prefix that was released last is evicted first."""

    def rank(self, group: int, page: int) -> tuple[int, int]:
        return -self.last_held[group, page], -self.depth[group, page]


@fault("records-do-not-rank", "CONV-6", "listed_pages_are_evicted_last[shape=state-only]")
class RecordsDoNotRank(Ranked):
    """Pages that a conversation's record lists are evicted by age, like any other."""


@fault("inner-block-goes-first", "EVICT-2", "shared_stem_outlasts_its_branches[block=4]")
class InnerBlockGoesFirst(Ranked):
    """Blocks with children are as old as their first owner, so a stem goes before its branches."""

    def rank(self, group: int, page: int) -> tuple[int, int]:
        committed = self.first_committed[group, page]
        return committed if self.depth[group, page] == 0 else self.last_held[group, page], 0


@fault(
    "E5",
    "EVICT-1",
    "last_window_outlasts_the_older_ones[shape=window-only,chunk=block]",
    "sglang#35515",
)
class LastWindowGoesFirst(Hooked):
    """A release renews the window pages that the request had left behind, so they outlast it."""

    def release(self, request: str, reason: Reason) -> None:
        state = self.live[request]
        super().release(request, reason)
        for group in self.windows:
            stale = group.stale(state.history)
            older = present(
                self.indexed(state, state.committed)[group.index, stale.start : stale.stop]
            )
            group.pool.lock(older)
            group.pool.unlock(older, state.priority)


@fault(
    "refusal-empties-the-cache",
    "REUSE-3",
    "prompt_that_can_never_fit_evicts_nothing[block=4,shares=on]",
)
class RefusalEmptiesTheCache(Hooked):
    """Everything is evicted for a prompt before it is found to be too long for the pool."""

    def admit(self, request: protocol.Request) -> int | protocol.Admission:
        answer = super().admit(request)
        if answer is protocol.Admission.REFUSED:
            for group in self.groups:
                group.pool.unlock(group.pool.allocate(group.pool.available))
        return answer


@fault(
    "deepest-goes-first", "EVICT-1", "branches_fork_again_after_their_uncle_is_evicted[block=16]"
)
class DeepestGoesFirst(Ranked):
    """The block that lies furthest into its prompt is evicted first, whatever its age."""

    def rank(self, group: int, page: int) -> tuple[int, int]:
        return -self.depth[group, page], self.last_held[group, page]


@fault(
    "split-renews-the-unmatched-suffix",
    "EVICT-1",
    "hit_renews_only_the_blocks_that_it_matches[shape=window-only]",
    "sglang#38482",
)
class SplitRenewsTheUnmatchedSuffix(Hooked):
    """A lookup that leaves a cached run midway makes the window pages and states of the rest of
    that run the most recently used."""

    def look_up(self, request: Request) -> int:
        for node, matched in self.indexed_path(request, len(request.tokens) - 1)[-1:]:
            for group in self.windows + self.states:
                suffix = on_device(group.pool, present(node.pages[group.index, matched:]))
                group.pool.lock(suffix)
                group.pool.unlock(suffix)
        return super().look_up(request)


@fault(
    "eviction-counts-skipped-blocks",
    "PAGE-2",
    "refusal_leaves_live_data_intact[block=4,edge=1]",
    "xllm#55",
)
class EvictionCountsSkippedBlocks(Hooked):
    """To evict n blocks it visits the n oldest in the index, and counts those that it skips for
    being in use. It then frees too few, and denies a request for which there is room."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._chains = [group for group in self.groups if not group.frees_blocks]
        self._last_used = [np.zeros(group.pool.total, np.int64) for group in self.groups]
        self._clock = 0

    def touch(self, request: Request) -> None:
        for group in self._chains:
            pages = held(request, group)[::-1]
            self._last_used[group.index][pages] = self._clock + np.arange(len(pages))
            self._clock += len(pages)

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        self.touch(request)
        return branch

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        super().commit(request, end, copy_tail=copy_tail)
        self.touch(request)
        if copy_tail:  # The index has a copy of the last page, which the request does not hold.
            for group in self._chains:
                tail = self.committed_pages(request)[group.index, end // self.block :]
                self._last_used[group.index][tail] = self._clock - blocks_for(end, self.block)

    def release(self, request: str, reason: Reason) -> None:
        self.touch(self.live[request])
        super().release(request, reason)

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        wanted = self.pages_wanted(request, length, loading=loading)
        for group in self._chains:
            pool, count = group.pool, wanted[group.index]
            if len(pool.device.free) < count <= pool.available:
                indexed = cached_on_device(pool)
                by_age = indexed[np.argsort(self._last_used[group.index][indexed])]
                visited = by_age[: count - len(pool.device.free)]
                if skipped := int(np.count_nonzero(pool.locks[visited])):
                    pool.unlock(pool.allocate(count - skipped))
                    return None
        return super().allocate(request, length, loading=loading)


@fault(
    "chains-are-released-root-first",
    "EVICT-2",
    "prefix_shrinks_from_its_tail[block=16,chunk=block,kept=4]",
    "vmlx-swift#161",
)
class ReleasesChainsRootFirst(Hooked):
    """Lets go of a chain of blocks from its root on, so the root is the first to be evicted, and
    the rest of the chain is lost with it."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        for group in self.groups:
            divert(group.pool.unlock, partial(self.unlock, group.pool))

    @staticmethod
    def unlock(pool: PagePool, pages: Pages, priority: int = 0) -> None:
        PagePool.unlock(pool, pages[::-1], priority)


@fault("highest-priority-has-no-queue", "CALL-1", "requests_of_all_priorities_share_a_full_pool")
class HighestPriorityHasNoQueue(Hooked):
    """It has a queue for each of a hundred priorities, and they run from 0 to 100."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._requests_by_priority = [0] * 100

    def look_up(self, request: Request) -> int:
        self._requests_by_priority[request.priority] += 1
        return super().look_up(request)
