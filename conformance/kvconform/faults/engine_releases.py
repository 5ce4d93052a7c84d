"""Faults that are modelled on bugs in published releases of real engines."""

from collections.abc import Mapping
from itertools import pairwise

from kvconform.faults.bases import HoardingUntilRelease, held
from kvconform.faults.hooks import Hooked, queued
from kvconform.faults.queueing import Preempts
from kvconform.faults.registry import fault
from kvconform.faults.variants import PREEMPTS
from kvref.cache import Growth
from kvref.pages import NO_PAGE, present
from kvref.request import Request


@fault(
    "decode-keys-have-one-image",
    "MEDIA-1",
    "images_share_the_block_that_decode_completes[block=4,count=2]",
    "vllm#51694",
)
class DecodeKeysHaveOneImage(Hooked):
    """A block that decode completes is keyed with the last of its media alone."""

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        if end > request.prompt_length and request.media:
            lost = range(request.prompt_length // self.block * self.block, request.media[-1].start)
            request.symbols = {at: its for at, its in request.symbols.items() if at not in lost}
        super().commit(request, end, copy_tail=copy_tail)


@fault(
    "load-takes-the-page-of-a-hit",
    "KV-1",
    "load_extends_a_hit_that_is_next_to_be_evicted[shape=gemma,load=asynchronous,local=2]",
    "vllm#44409",
)
class LoadTakesThePageOfAHit(Hooked):
    """A group's hit is held only after the load has its pages. If it was next to be evicted, it is
    one of them."""

    def look_up(self, request: Request) -> int:
        idle = self.groups[-1].pool.device.idle
        self._next_to_go = idle.peek(1).copy() if idle.length else queued(idle)
        return super().look_up(request)

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        group = self.groups[-1]
        is_hit = set(self._next_to_go) & set(request.table.pages[group.index])
        takes_it = loading and is_hit and not group.pool.device.free
        if (growth := super().allocate(request, length, loading=loading)) and takes_it:
            cell = request.table.up_to(length)[group.index, -1:]
            group.pool.lock(self._next_to_go)
            group.pool.unlock(cell.copy())
            cell[:] = self._next_to_go
        return growth


@fault(
    "states-pile-up-a-step-ahead",
    "HYB-3",
    "long_prefill_is_always_a_step_ahead[shape=mamba-hybrid,blocks=2]",
)
class StatesPileUpAStepAhead(HoardingUntilRelease):
    """Old states are given back only after a step with no other reserved behind it."""

    def advance(self, request: Request, history: int) -> None:
        if request.reserved == history:
            self.give_up_hoard(request.id)
        if request.reserved > history:
            for group in self.states:
                stale = request.table.pages[group.index, : group.stale(history).stop]
                self.hoard(request, group, present(stale))
        super().advance(request, history)


@fault(
    "hit-renews-every-state",
    "EVICT-1",
    "what_a_hit_passes_over_goes_first[shape=mamba-hybrid]",
    "sglang#31648",
)
class HitRenewsEveryState(Hooked):
    """A hit renews all the states on its path, and not only the one from which it resumes."""

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        for group in self.states:
            states = present(self.indexed(request, request.history)[group.index])
            group.pool.lock(states)
            group.pool.unlock(states, request.priority)
        return branch


@fault(
    "fork-raises-in-a-full-pool",
    "CALL-1",
    "forks_outgrow_the_pool[shape=llama,edge=-1]",
    "transformers#46251",
)
class ForkRaisesInAFullPool(Hooked):
    """A fork counts on a page for its copy of the last block, and raises if there is none."""

    def fork(self, request: str, child: str) -> bool:
        copies = sum(other.borrowed is not None for other in self.live.values())
        if copies >= self.groups[0].pool.available:
            raise RuntimeError("no free block")
        return super().fork(request, child)


@fault("last-slot-is-kept-back", "CALL-1", "request_fills_the_pool_a_step_ahead[left=1]")
class LastSlotIsKeptBack(Hooked):
    """A request is ended once its reserved tokens fill the pool, though a step of it is pending."""

    def computed(self, granted: Mapping[str, range]) -> None:
        super().computed(granted)
        for request in [self.live[name] for name in granted]:
            if request.history < request.reserved == self.groups[0].pool.size * self.block:
                self.release(str(request.id), "finished")


@fault(
    "twins-merge-a-partial-block",
    "KV-2",
    "twins_part_ways_a_step_ahead[edge=0,alike=1]",
    "transformers#47809",
)
class TwinsMergeAPartialBlock(Hooked):
    """Requests with equal replies so far are merged down to their last, partly filled block."""

    def computed(self, granted: Mapping[str, range]) -> None:
        super().computed(granted)
        replying = [r for r in self.live.values() if r.prompt_length < r.history == len(r.tokens)]
        for first, second in pairwise(replying):
            if first.tokens == second.tokens:
                for group, row in second.table.rows():
                    shared = present(first.table.pages[group.index])
                    group.pool.lock(shared)
                    group.pool.unlock(present(row))
                    row[row != NO_PAGE] = shared


@fault(
    "victim-frees-its-twins-reply",
    "PAGE-4",
    "twins_decode_alike_until_the_pool_is_full[edge=0,pages=5]",
    base=PREEMPTS,
)
class VictimFreesItsTwinsReply(Preempts):
    """Equal replies are known by one key, under which a preemption frees the pages of both."""

    def preempt(self, victim: Request) -> str:
        reply = range(victim.prompt_length // self.block, victim.history // self.block)
        for twin in self.live.values():
            if twin is not victim and twin.key(victim.history) == victim.key(victim.history):
                for group in self.groups:
                    group.pool.unlock(held(twin, group, reply))
        return super().preempt(victim)
