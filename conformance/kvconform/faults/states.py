"""Recurrent states that are filed in the wrong place, changed, or not kept."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from kvconform import protocol
from kvconform.faults import variants
from kvconform.faults.bases import Misconfigured
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvconform.faults.windows import Overreaching
from kvconform.protocol import Admission, Reservation
from kvref.group import Group
from kvref.request import Request


class Misfiling(Hooked):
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
    "snapshots_are_committed_in_mid_prefill[snapshots=aligned,block=4,chunk=long]",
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
        for point in request.commit_points if self.states else ():
            if request.history < point < history:
                self.file_state(request, history, point)
        super().advance(request, history)


@fault(
    "M2",
    "SNAP-2",
    "hits_end_on_snapshot_points[snapshots=unaligned,block=4,policy=per_request,partial=on]",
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
    "snapshot_survives_everyone_who_decodes_from_it[shape=state-only,edge=1,policy=per_request]",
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
class DueSnapshotIsAHit(variants.LooksUpWhenScheduled):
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
        if self.groups[group].kind.is_recurrent and stop == live.history and not live.totals:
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
    "interval-is-ignored",
    "SNAP-2",
    "snapshots_are_committed_in_mid_prefill[snapshots=aligned,block=4,chunk=long]",
)
class IntervalIsIgnored(Misconfigured):
    """No periodic snapshot is taken."""

    overrides: ClassVar[dict[str, Any]] = {"mamba_state_config": {"periodic_snapshot_interval": 0}}


@fault(
    "offsets-are-ignored",
    "SNAP-2",
    "hits_end_on_snapshot_points[snapshots=from-end,block=4,policy=per_request,partial=on]",
)
class OffsetsAreIgnored(Misconfigured):
    """No snapshot is taken at an offset from the prompt's start or end."""

    overrides: ClassVar[dict[str, Any]] = {
        "mamba_state_config": {
            "additional_snapshot_offsets_from_start": [],
            "additional_snapshot_offsets_from_end": [],
        }
    }


@fault(
    "conversations-keep-the-interval",
    "SNAP-2",
    "hits_end_on_snapshot_points[snapshots=aligned,block=4,policy=per_conversation,partial=on]",
)
class ConversationsKeepTheInterval(Hooked):
    """Periodic snapshots are taken under `per_conversation` too."""

    def admit(self, request: protocol.Request) -> int | Admission:
        answer = super().admit(request)
        given = self.setup.llm_args["kv_cache_config"].get("mamba_state_config", {})
        live, interval = self.live.get(request.id), given.get("periodic_snapshot_interval")
        if live and interval and self.states and self.policy.min_snapshot:
            periodic = range(interval, live.prompt_length + 1, interval)
            live.commit_points = sorted({*live.commit_points, *periodic})
        return answer


@fault(
    "branch-switch-is-ignored",
    "SNAP-3",
    "third_prompt_hits_where_two_have_forked[block=4,edge=0,policy=per_request]",
)
class BranchSwitchIsIgnored(Misconfigured):
    """No snapshot is taken where a prompt forks."""

    overrides: ClassVar[dict[str, Any]] = {"mamba_state_config": {"enable_branch_snapshot": False}}


@fault("policy-is-overridden-silently", "SNAP-4", "overriding_the_policy_gives_a_warning")
class PolicyIsOverriddenSilently(Hooked):
    """`all_reusable` acts as `per_request`, with no warning."""

    def reserve(self, wanted: Mapping[str, int]) -> Reservation:
        reservation = super().reserve(wanted)
        return replace(reservation, notices=[n for n in reservation.notices if n.topic != "policy"])


@fault(
    "fork-is-not-committed", "SNAP-2", "prompt_that_forked_early_is_repeated[shape=mamba-hybrid]"
)
class ForkIsNotCommitted(Hooked):
    """A prompt that leaves the cached tokens where no state was kept takes no snapshot."""

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self._forks: set[Request] = set()

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        if self.states and branch > request.history:
            self._forks.add(request)
        return branch

    def commit_end(self, request: Request, *, closing: bool) -> int:
        return 0 if request in self._forks else super().commit_end(request, closing=closing)
