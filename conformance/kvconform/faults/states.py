"""Recurrent states that are filed in the wrong place, changed, missing or held too long."""

import numpy as np
from numpy.typing import NDArray

from kvconform.faults import variants
from kvconform.faults.bases import (
    HoardingUntilRelease,
    RemembersPreemptions,
    has_run,
    is_waiting_with_a_hit,
)
from kvconform.faults.hooks import Hooked
from kvconform.faults.queueing import LooksUpWhenScheduled
from kvconform.faults.registry import fault
from kvconform.faults.windows import Overreaching
from kvref.cache import Growth
from kvref.group import Group, blocks_for
from kvref.pages import NO_PAGE, present
from kvref.request import Request


class Misfiling(Hooked):
    """Can commit a recurrent state under a position at which it was not taken."""

    def file_state(self, request: Request, history: int, position: int) -> None:
        """Commit the state after `history` tokens as the one at an earlier block boundary."""
        if position <= request.committed or not all(g.pool.available for g in self.states):
            return
        ours, theirs = (history - 1) // self.block, position // self.block - 1
        for group in self.states:
            request.table.drop(group, range(theirs, theirs + 1))
            row = request.table.pages[group.index]
            row[theirs : theirs + 1] = group.pool.duplicate(row[ours : ours + 1])
        self.commit(request, position, copy_tail=False)


@fault(
    "M1",
    "KV-1",
    "snapshots_are_committed_in_mid_prefill[snapshots=aligned,block=4,chunk=short]",
    "vllm#51113, vllm#34587",
)
class ChunkRunsPastTheSnapshot(Misfiling):
    """A chunk runs over a snapshot's boundary, and its last state is filed as the boundary's."""

    def grant(self, request: Request, count: int) -> range | None:
        points = request.commit_points
        request.commit_points = [p for p in points if p % self.block or not self.states]
        span = super().grant(request, count)
        request.commit_points = points
        return span

    def advance(self, request: Request, history: int) -> None:
        if self.states:
            for point in request.commit_points:
                if request.history < point < history:
                    self.file_state(request, history, point)
        super().advance(request, history)


@fault(
    "M2",
    "SNAP-2",
    "hits_end_on_snapshot_points[snapshots=unaligned,block=4,policy=per_request,partial=off]",
    "sglang#34808",
)
class StateIsFiledAtThePageEdge(Misfiling):
    """A snapshot inside a block is filed at the boundary before it."""

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        if self.states and end % self.block:
            self.file_state(request, end, end - end % self.block)
        super().commit(request, end, copy_tail=copy_tail)


@fault(
    "M3",
    "KV-1",
    "snapshot_survives_everyone_who_decodes_from_it[shape=state-only,edge=-1,policy=per_request]",
    "vllm#57908",
)
class SnapshotIsTheLiveState(Hooked):
    """A request goes on in the very page of the snapshot that it committed."""

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        super().commit(request, end, copy_tail=copy_tail and not self.states)


@fault(
    "W3",
    "REUSE-1",
    "twins_start_in_one_batch[shape=three-kinds,chunk=whole,policy=per_request]",
    "vllm#29387",
    variants.LOOKS_UP_WHEN_SCHEDULED,
)
class DueSnapshotIsAHit(LooksUpWhenScheduled):
    """A snapshot that this step will compute is a hit for a later request of the same step."""

    def grant(self, request: Request, count: int) -> range | None:
        span = super().grant(request, count)
        if (
            span
            and self.states
            and span.stop in request.commit_points
            and not span.stop % self.block
        ):
            self.commit(request, span.stop, copy_tail=False)
        return span


@fault(
    "G3",
    "PAGE-1",
    "chat_with_repeats_and_forks[shape=mamba-hybrid,block=4,policy=per_request,partial=on]",
    "vllm#55600, vllm#53142",
)
class StateIsSoughtByAnotherBlockSize(Hooked):
    """After a hit, the state's block is worked out with blocks of half the size."""

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        live, slots = self.live[request], super().slots(request, group, start, stop)
        if self.groups[group].kind.is_recurrent and stop == live.history and not has_run(live):
            return live.table.slots(self.groups[group], 2 * start, 2 * start + 1)
        return slots


@fault(
    "state-is-not-required",
    "HYB-1",
    "hit_at_every_length[shape=state-only,edge=1,policy=all_reusable]",
    base=variants.WITHOUT_POLICIES,
)
class StateIsNotRequired(Overreaching, variants.WithoutPolicies):
    """The attention layers alone decide the hit of a hybrid model."""

    def accepts(self, complete: list[Group]) -> bool:
        return all(group in complete or group in self.states for group in self.groups)


@fault(
    "reused-state-is-swept",
    "PAGE-1",
    "cancelled_turn_leaves_the_records_alone[shape=mamba-hybrid,ran=1,reason=preempted]",
    "rtp-llm#923",
)
class SweepsTheReusedState(Hooked):
    """A first allocation already sweeps the states before the last two blocks, periodic ones aside.
    That takes the state of the hit, which the step has yet to read."""

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        growth = super().allocate(request, length, loading=loading)
        if growth is not None and not loading and is_waiting_with_a_hit(request):
            snapshots = self.backend.llm_args.kv_cache_config.mamba_state_config
            interval = snapshots.periodic_snapshot_interval
            if not interval or request.history % interval:
                for group in self.states:
                    request.table.drop(group, range(max(0, blocks_for(length, self.block) - 2)))
        return growth


@fault(
    "state-retirement-stops-at-a-gap",
    "CONV-3",
    "under_conditions[divergent_turn_releases_the_oldest_record,row=284]",
    "vllm#55450",
)
class StateRetirementStopsAtGap(HoardingUntilRelease):
    """With a later chunk in flight, old states are retired from the newest back to the first block
    that has none. Those before that gap are held until the request ends."""

    def advance(self, request: Request, history: int) -> None:
        if request.reserved > history:
            for group in self.states:
                stale = request.table.pages[group.index, : group.stale(history).stop]
                if len(gaps := np.flatnonzero(stale == NO_PAGE)):
                    self.hoard(request, group, present(stale[: gaps[-1]]))
        super().advance(request, history)


@fault(
    "connector-is-assumed-to-bring-the-state",
    "KV-1",
    "external_tokens_fill_every_group[shape=mamba-hybrid,local=0,policy=all_reusable]",
    "vllm#54302",
)
class ConnectorAssumedToBringState(Hooked):
    """With a connector, a hybrid model's local hit is that of full attention, even where no state
    was kept. If the connector then loads nothing, the request goes on from a blank page."""

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        hybrid = 0 < len(self.states) < len(self.groups) and not self.windows
        if self.link and hybrid and all(group.pool.available for group in self.states):
            table = self.indexed(request, len(request.tokens) - 1)
            if (length := table.shape[1] * self.block) > request.history:
                (group,) = self.states
                blank = group.pool.allocate(1)
                table[group.index, -1:] = blank
                self.start_from(request, length, table)
                group.pool.unlock(blank)
        return branch


@fault(
    "M4",
    "STATE-1",
    "first_state_is_zeros[shape=state-only,first_chunk=1]",
    "vllm#32118",
    variants.CLEARS_STATES,
)
class OneTokenIsTakenForDecode(variants.ClearsStates):
    """A first chunk of one token is taken for a decode step, so its state page is not cleared."""

    def begins_anew(self, request: str, span: range) -> bool:
        return span.start == 0 and len(span) > 1


@fault(
    "resumed-state-is-not-cleared",
    "STATE-1",
    "first_state_is_zeros[shape=state-only,first_chunk=2]",
    base=variants.CLEARS_STATES,
)
class ResumedStateIsNotCleared(RemembersPreemptions, variants.ClearsStates):
    """A state page is cleared for a new request, and not for one that was preempted."""

    def begins_anew(self, request: str, span: range) -> bool:
        return span.start == 0 and request not in self.preempted
