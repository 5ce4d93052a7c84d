"""Pages that are never given back."""

from collections.abc import Mapping

from kvconform.adapters.kvref import Manager
from kvconform.faults.bases import are_duplicates, held, is_waiting_with_a_hit, lose_a_page
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import Variant, fault
from kvconform.protocol import Capability, Reason
from kvref.cache import Growth
from kvref.request import Request


@fault("L1", "PAGE-3", "hit_whose_remainder_does_not_fit[block=4,partial=on]", "vllm#11565")
class RefusalKeepsTheHit(Hooked):
    """Each attempt to fit a request takes references to its hit, and a refusal keeps them."""

    def grant(self, request: Request, count: int) -> range | None:
        span = super().grant(request, count)
        if not span and is_waiting_with_a_hit(request):
            self.groups[0].pool.lock(held(request, self.groups[0]))
        return span


@fault(
    "L2",
    "PAGE-3",
    "abort_and_preempt_with_mixed_layers[shape=state-only,policy=per_request]",
    "sglang#16067, sglang#21404",
)
class UnscheduledHitKeepsAState(Hooked):
    """The state page taken for a hit is kept if the request never runs."""

    def release(self, request: str, reason: Reason) -> None:
        if is_waiting_with_a_hit(self.live[request]):
            for group in self.states:
                lose_a_page(group)
        super().release(request, reason)


@fault(
    "refusal-keeps-other-groups",
    "PAGE-3",
    "refusal_by_any_one_group[shape=three-kinds,policy=per_request]",
)
class RefusalKeepsOtherGroups(Hooked):
    """When one group has no room, what was taken in the others is not given back."""

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        if not (growth := super().allocate(request, length, loading=loading)):
            wanted = self.pages_wanted(request, length, loading=loading)
            for group, count in zip(self.groups, wanted, strict=True):
                if len(self.groups) > 1 and count <= group.pool.available:
                    group.pool.allocate(count)
        return growth


@fault("abort-in-prefill-leaks", "PAGE-3", "abort_between_any_two_steps[block=1,steps=1]")
class AbortInPrefillLeaks(Hooked):
    """A request that is aborted between two chunks keeps its last page."""

    def release(self, request: str, reason: Reason) -> None:
        live = self.live[request]
        if reason == "aborted" and live.history < live.prompt_length:
            self.groups[0].pool.lock(held(live, self.groups[0])[-1:])
        super().release(request, reason)


@fault("eviction-leaks", "PAGE-4", "pool_turns_over_many_times[block=4]")
class EvictionLeaks(Hooked):
    """An allocation that has to evict loses one more page."""

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        free = self.backend.usage()[0].free
        growth = super().allocate(request, length, loading=loading)
        if growth and growth.pages[0] > free:
            lose_a_page(self.groups[0])
        return growth


@fault(
    "duplicates-leak",
    "PAGE-4",
    "same_prefix_computed_twice_at_once[block=16,chunk=short,leaver=1,policy=all_reusable]",
)
class DuplicatesLeak(Hooked):
    """A committed page is left to the index to free, even if the index kept another copy."""

    def release(self, request: str, reason: Reason) -> None:
        live, group = self.live[request], self.groups[0]
        pages = held(live, group, range(live.committed // self.block))
        group.pool.lock(pages[~group.pool.cached[pages]])
        super().release(request, reason)


@fault("withdrawn-partial-hit-leaks", "PAGE-3", "partial_hit_is_withdrawn_before_it_runs[block=4]")
class WithdrawnPartialHitLeaks(Hooked):
    """Only the copy lets go of a partly matched block, so one that is never copied stays held."""

    def release(self, request: str, reason: Reason) -> None:
        if self.live[request].borrowed is not None:
            self.groups[0].pool.lock(held(self.live[request], self.groups[0])[-1:])
        super().release(request, reason)


@fault(
    "revert-keeps-its-pages",
    "REVERT-1",
    "reverted_step_leaves_no_trace[shape=llama,edge=0,connector=on]",
    base=Variant("without-stats", Manager, frozenset({Capability.STATS})),
)
class RevertKeepsItsPages(Hooked):
    """A reverted step's pages stay in the request's table."""

    def revert(self, granted: Mapping[str, range]) -> None:
        for name, span in granted.items():
            self.live[name].reserved = span.start
            self.stats.revert(self.live[name])
        if self.link:
            self.link.cancel_step()


@fault(
    "repeated-output-is-orphaned",
    "PAGE-3",
    "random_walks[about=connector,block=2]",
    "FastDeploy#6226",
)
class OrphansRepeatedOutput(Hooked):
    """Indexes blocks of generated tokens without matching them first. Where another request has
    generated the same block, one of the two pages is left with no owner, and is never recycled."""

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        if end > request.prompt_length:
            first = max(request.committed, request.prompt_length) // self.block
            for group, row in zip(self.groups, self.indexed(request, end), strict=True):
                theirs, ours = row[first:], request.table.pages[group.index, first : len(row)]
                group.pool.lock(ours[are_duplicates(ours, theirs)])
        super().commit(request, end, copy_tail=copy_tail)
