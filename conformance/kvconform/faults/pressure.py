"""Managers that are right until memory has been short."""

from collections.abc import Mapping, Sequence

import numpy as np

from kvconform import protocol
from kvconform.faults.bases import Evicting
from kvconform.faults.hooks import Hooked
from kvconform.faults.queueing import LooksUpWhenScheduled, Preempts, WaitsForPrefixes
from kvconform.faults.registry import fault
from kvconform.faults.variants import DECLARES_LITTLE, PREEMPTS, WAITS_FOR_PREFIXES, DeclaresLittle
from kvconform.protocol import Reason, Setup
from kvref.cache import Growth
from kvref.group import Group
from kvref.pages import Pages, present
from kvref.request import Request


@fault(
    "partial-hits-end-with-the-first-eviction",
    "PART-1",
    "full_pool_serves_the_prompt_that_has_just_ended[edge=-1]",
)
class PartialHitsEndWithTheFirstEviction(Evicting):
    """Once it has evicted a page, it makes no hit that ends inside a block."""

    def evict(self, group: Group, pages: Pages) -> None:
        self.stop_matching_inside_blocks()
        super().evict(group, pages)


@fault(
    "snapshots-end-with-the-first-eviction",
    "SNAP-2",
    "full_pool_serves_what_it_has_not_evicted[shape=mamba-hybrid,edge=-1,policy=all_reusable]",
)
class SnapshotsEndWithTheFirstEviction(Evicting):
    """Once it has evicted a page, it takes no snapshot of a state."""

    def commit_end(self, request: Request, *, closing: bool) -> int:
        is_off = self.has_evicted and self.states
        return 0 if is_off else super().commit_end(request, closing=closing)


@fault(
    "every-allocation-empties-the-cache",
    "REUSE-3",
    "newest_prefixes_outlive_every_eviction[block=4,edge=0]",
)
class EveryAllocationEmptiesTheCache(Evicting):
    """Once it has evicted a page, it drops all idle pages whenever it allocates one."""

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        if self.has_evicted and any(self.pages_wanted(request, length, loading=loading)):
            self.drop_idle_pages()
        return super().allocate(request, length, loading=loading)


@fault(
    "cache-is-emptied-without-an-order",
    "EVICT-4",
    "one_new_block_costs_one_cached_block",
    base=DECLARES_LITTLE,
)
class CacheIsEmptiedWithoutAnOrder(EveryAllocationEmptiesTheCache, DeclaresLittle):
    """A manager that declares no order of eviction drops all idle pages whenever it allocates one,
    once it has evicted a page."""


@fault(
    "index-entry-outlives-its-page",
    "KV-1",
    "recycled_page_gets_equal_tokens_after_another_prefix[block=4,first=3,pages=7]",
    "nano-vllm@44a51af",
)
class IndexEntryOutlivesItsPage(Hooked):
    """A recycled page keeps its old entry, and a lookup checks only that page's own tokens."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._entries: dict[tuple[object, bytes], Pages] = {}
        self._tokens: dict[int, list[int]] = {}

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        first = request.committed // self.block
        super().commit(request, end, copy_tail=copy_tail)
        for block, pages in enumerate(self.indexed(request, end).T[first:], first):
            self._entries[self._key(request, block)] = pages
            self._tokens[int(pages[0])] = self._tokens_of(request, block)

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        block = request.history // self.block
        if len(self.groups) > 1 or (block + 1) * self.block >= len(request.tokens):
            return branch
        pages = self._entries.get(self._key(request, block))
        if (
            pages is not None
            and self.groups[0].pool.cached[pages[0]]
            and self._tokens[int(pages[0])] == self._tokens_of(request, block)
        ):
            table = np.column_stack((request.table.up_to(block * self.block), pages))
            self.start_from(request, (block + 1) * self.block, table)
        return branch

    def _key(self, request: Request, block: int) -> tuple[object, bytes]:
        return request.scope, bytes(request.key((block + 1) * self.block))

    def _tokens_of(self, request: Request, block: int) -> list[int]:
        return list(request.tokens[block * self.block : (block + 1) * self.block])


@fault(
    "victim-resumes-with-its-prompt-alone",
    "CALL-1",
    "every_victim_runs_to_its_end[block=1,count=2,shared=on]",
    "nano-vllm@0f605a5",
    PREEMPTS,
)
class VictimResumesWithItsPromptAlone(Preempts):
    """A request that the manager has preempted gets a table for its prompt, without its reply."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._prompts: dict[str, int] = {}

    def admit(self, request: protocol.Request) -> int | protocol.Admission:
        self._prompts.pop(request.id, None)
        return super().admit(request)

    def preempt(self, victim: Request) -> str:
        self._prompts.setdefault(str(victim.id), victim.prompt_length)
        return super().preempt(victim)

    def advance(self, request: Request, history: int) -> None:
        if history > self._prompts.pop(str(request.id), history):
            raise IndexError("the table is shorter than the request")
        super().advance(request, history)


@fault(
    "evicted-snapshot-prunes-a-live-path",
    "CALL-1",
    "pool_turns_over_between_the_steps_of_a_request[shape=state-only,policy=all_reusable]",
    "TensorRT-LLM#18095",
)
class EvictedSnapshotPrunesALivePath(Hooked):
    """Evicting a live request's latest snapshot prunes the node that it will commit onto."""

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        if self.is_pruning() and self.has_lost_its_commits(request):
            raise ReferenceError("the parent block has left the tree")
        super().commit(request, end, copy_tail=copy_tail)

    def is_pruning(self) -> bool:
        return len(self.states) == len(self.groups)


@fault(
    "evicted-snapshot-prunes-a-hybrid-path",
    "CALL-1",
    "pool_turns_over_between_the_steps_of_a_request[shape=mamba-hybrid,uneven=on]",
)
class EvictedSnapshotPrunesAHybridPath(EvictedSnapshotPrunesALivePath):
    """In a hybrid model, evicting a live request's latest snapshot prunes the node that it will
    commit onto, although it still holds that node's attention pages."""

    def is_pruning(self) -> bool:
        return 0 < len(self.states) < len(self.groups)


@fault(
    "evicted-window-prunes-a-live-path",
    "CALL-1",
    "pool_turns_over_between_the_steps_of_a_request[shape=window-only,policy=per_request]",
)
class EvictedWindowPrunesALivePath(EvictedSnapshotPrunesALivePath):
    """Evicting the window pages that a live request has hit, and then left behind, prunes the node
    that it will commit onto."""

    def is_pruning(self) -> bool:
        return len(self.windows) == len(self.groups) and self.policy.min_snapshot


@fault(
    "waiting-request-commits-its-source",
    "CALL-1",
    "source_of_a_partial_hit_leaves_while_it_waits[source=evicted,runs=off]",
)
class WaitingRequestCommitsItsSource(Hooked):
    """A request that ends before it runs commits the partial page that it has only borrowed, if
    the tree has let go of that."""

    def release(self, request: str, reason: protocol.Reason) -> None:
        ending = self.live[request]
        if ending.borrowed is not None and self.has_lost_its_commits(ending):
            raise AssertionError("the page has been committed already")
        super().release(request, reason)


@fault(
    "recycled-page-stays-computed",
    "REUSE-1",
    "prefill_then_decode[block=1,chunk=short,edge=-1]",
    "vllm#5364",
)
class RecycledPageStaysComputed(Hooked):
    """A page that is won by eviction keeps its mark as computed. So once no page is free, a new
    prompt's whole blocks pass for a hit."""

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        group, end = self.groups[0], (len(request.tokens) - 1) // self.block * self.block
        plain = len(self.groups) == 1 and not group.frees_blocks and request.borrowed is None
        missing = (end - request.history) // self.block
        if plain and not group.pool.device.free and 0 < missing <= group.pool.available:
            request.table.grow(end, request.table.vacancies(end, loading=False))
            request.history = request.reserved = end
        return branch


@fault(
    "resumed-tail-leaves-a-stale-child",
    "CALL-1",
    "abort_and_preempt_with_mixed_layers[shape=gemma,policy=all_reusable]",
    "TensorRT-LLM#10922",
)
class ResumedTailLeavesAStaleChild(Evicting):
    """When a request that was preempted inside a block resumes and fills it, the block before
    keeps a child under the old, shorter key. Evicting that block then fails a check."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._paused: dict[str, int] = {}
        self._resumed: dict[Request, int] = {}
        self._parents: dict[int, int] = {}
        """The pages of the first group that have a stale child, each with its generation."""

    def release(self, request: str, reason: Reason) -> None:
        live = self.live[request]
        super().release(request, reason)
        self._resumed.pop(live, None)
        if reason == "preempted" and live.committed > self.block and live.committed % self.block:
            self._paused[request] = live.committed

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        if self._paused.pop(str(request.id), None) == request.history:
            self._resumed[request] = request.history // self.block
        return branch

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        super().commit(request, end, copy_tail=copy_tail)
        if request in self._resumed and end // self.block > self._resumed[request]:
            block = self._resumed.pop(request)
            for page in present(self.indexed(request, end)[0, block - 1 : block]).tolist():
                self._parents[page] = int(self.groups[0].pool.generations[page])

    def evict(self, group: Group, pages: Pages) -> None:
        if group is self.groups[0]:
            for page in pages.tolist():
                if self._parents.get(page) == group.pool.generations[page]:
                    raise AssertionError("an evicted block still has a child")
        super().evict(group, pages)


@fault(
    "one-missing-page-ends-the-batch",
    "PAGE-6",
    "one_missing_page_costs_one_victim[block=4]",
    "atlas#375",
    PREEMPTS,
)
class OneMissingPageEndsTheBatch(Preempts):
    """When one request finds no page to decode, every request of the step is preempted."""

    def victims(self, urgent: list[Request]) -> list[Request]:
        return urgent


_TOO_MUCH_WORK = (
    "scheduler_finishes_more_work_than_fits[shape=llama,chunk=block,shared=on,prompt_blocks=1]"
)


@fault("nobody-gives-way", "PAGE-7", _TOO_MUCH_WORK, "DeepSpeed-MII#274", PREEMPTS)
class NobodyGivesWay(Preempts):
    """When every running request needs a page and none is free, all wait for one."""

    def has_room_for(self, urgent: Sequence[Request], wanted: Mapping[str, int]) -> bool:
        return True


@fault("victim-takes-its-pages-back", "PAGE-7", _TOO_MUCH_WORK, base=PREEMPTS)
class VictimTakesItsPagesBack(Preempts):
    """A preempted request locks its hit again before the running ones have their pages."""

    def arrive(self, request: protocol.Request) -> None:
        LooksUpWhenScheduled.arrive(self, request)


@fault(
    "waits-for-an-aborted-prefix",
    "PAGE-8",
    "request_goes_on_when_the_one_it_waits_for_ends[shape=llama,reason=aborted]",
    base=WAITS_FOR_PREFIXES,
)
class WaitsForAnAbortedPrefix(WaitsForPrefixes):
    """Those who wait for a prefix are woken when it is computed, and not when it is aborted."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._waited_for: dict[str, Request] = {}

    def waits(self, name: str, running: Sequence[Request]) -> bool:
        for other in running:
            if super().waits(name, [other]):
                self._waited_for.setdefault(name, other)
        awaited = self._waited_for.get(name)
        return awaited is not None and awaited.history < awaited.prompt_length


@fault(
    "list-leaves-out-idle-pages", "REUSE-7", "hits_follow_the_list_as_the_pool_turns_over[edge=0]"
)
class ListLeavesOutIdlePages(Hooked):
    """`cached_pages` lists nothing while no request is live, which would hide any lost hit."""

    def cached_pages(self) -> list[protocol.CachedPage]:
        return super().cached_pages() if self.live else []
