"""Snapshots of a recurrent state that are not taken as configured, or not kept."""

from collections.abc import Mapping
from typing import Any, ClassVar

from kvconform import protocol
from kvconform.faults.bases import Misconfigured, cache_config, without_notices
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvconform.protocol import Admission, Reason, Reservation, Setup
from kvref.group import Group
from kvref.pages import Pages
from kvref.request import Request, RequestId


@fault(
    "interval-is-ignored",
    "SNAP-2",
    "snapshots_are_committed_in_mid_prefill[snapshots=aligned,block=4,chunk=short]",
)
class IntervalIsIgnored(Misconfigured):
    """No periodic snapshot is taken."""

    overrides: ClassVar[dict[str, Any]] = {"mamba_state_config": {"periodic_snapshot_interval": 0}}


@fault(
    "offsets-are-ignored",
    "SNAP-2",
    "hits_end_on_snapshot_points[snapshots=from-end,block=4,policy=all_reusable,partial=on]",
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
    "hits_end_on_snapshot_points[snapshots=aligned,block=4,policy=per_conversation,partial=off]",
)
class ConversationsKeepTheInterval(Hooked):
    """Periodic snapshots are taken under `per_conversation` too."""

    def admit(self, request: protocol.Request) -> int | Admission:
        answer = super().admit(request)
        given = cache_config(self.setup).get("mamba_state_config", {})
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
        return without_notices(super().reserve(wanted), "policy")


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


@fault("snapshot-insists-on-a-state-page", "CALL-1", "warm_walks[number=27]", "sglang#36770")
class SnapshotInsistsOnAStatePage(Hooked):
    """When a snapshot needs a state page and all are held, it crashes instead of doing without."""

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        super().commit(request, end, copy_tail=copy_tail)
        if not (copy_tail and end % self.block):
            return
        if any(not g.pool.available for g in self.states) and self.committed_length(request) < end:
            raise AssertionError("the state pool is exhausted")


@fault(
    "cut-prefill-strands-its-snapshots",
    "SNAP-2",
    "snapshots_are_committed_in_mid_prefill[snapshots=aligned,block=4,chunk=short]",
    "LightLLM#1348",
)
class StrandsSnapshotsOfCutPrefill(Hooked):
    """When a request is preempted or aborted in the middle of its prompt, the state snapshots that
    it took on the way are neither kept for reuse nor freed."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._taken: dict[RequestId, list[tuple[Group, Pages, int]]] = {}

    def has_snapshot(self, request: Request, end: int) -> bool:
        return self.backend.probe_reuse(request.scope, request.tokens[:end], request.media) == end

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        is_new = bool(self.states) and not self.has_snapshot(request, end)
        super().commit(request, end, copy_tail=copy_tail)
        if is_new and self.has_snapshot(request, end):
            for group in self.states:
                page = self.committed_pages(request)[group.index, -1:]
                entry = (group, page, group.pool.generations[page].item())
                self._taken.setdefault(request.id, []).append(entry)

    def release(self, request: str, reason: Reason) -> None:
        taken, leaver = self._taken.pop(request, ()), self.live[request]
        if reason != "finished" and leaver.history < leaver.prompt_length:
            for group, page, generation in taken:
                if group.pool.generations[page].item() == generation:
                    group.pool.lock(page)
                    self.unindex(group, page)
        super().release(request, reason)
