"""Managers that keep or drop other pages than their retention settings ask for."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from kvconform import protocol
from kvconform.faults.bases import Misconfigured, cache_config, held, reconfigured
from kvconform.faults.hooks import Hooked, Unscoped
from kvconform.faults.part_hooks import Copying, Expiring
from kvconform.faults.registry import fault
from kvconform.protocol import RetentionRange, Setup
from kvref.request import Request
from kvref.retention import DEFAULT_PRIORITY

_OFFLOADED = "only_pages_of_enough_priority_are_offloaded[shape=llama,priority={}]"


@fault(
    "conversation-is-its-id-alone",
    "CONV-8",
    "two_tenants_use_one_conversation_id[shape=gemma,field=lora]",
)
class ConversationIsItsIdAlone(Unscoped):
    """One tenant's turn releases the record of another that uses the same id."""


@fault(
    "extended-turns-are-kept",
    "RETAIN-1",
    "sub_agent_leaves_its_parents_turn_alone[shape=gemma,turns=2,edge=0]",
)
class ExtendedTurnsAreKept(Misconfigured):
    """`drop_extended_turns` is ignored, so a sub-agent's turns push out its parent's."""

    overrides: ClassVar[dict[str, Any]] = {"block_reuse_config": {"drop_extended_turns": False}}


@fault(
    "dropping-turns-lifts-the-limit",
    "RETAIN-1",
    "turns_that_extend_nothing_are_limited[shape=gemma,turns=2,then=edited]",
)
class DroppingTurnsLiftsTheLimit(Hooked):
    """With `drop_extended_turns`, a record that no turn extends is kept for ever."""

    def __init__(self, setup: Setup) -> None:
        if cache_config(setup).get("block_reuse_config", {}).get("drop_extended_turns"):
            setup = reconfigured(setup, {"block_reuse_config": {"max_num_turns": 2**31}})
        super().__init__(setup)


@fault(
    "only-states-are-kept-at-forks",
    "RETAIN-2",
    "third_prompt_resumes_at_the_fork_of_two[shape=gemma,policy=per_request,edge=-1]",
)
class OnlyStatesAreKeptAtForks(Hooked):
    """A model with windows and no recurrent layer takes no branch snapshot."""

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        return branch if self.states else 0


class Shifted(Hooked):
    """Runs with another `cold_tier_offload_min_priority` than it was given."""

    shift: ClassVar[int]

    def __init__(self, setup: Setup) -> None:
        config, key = cache_config(setup), "cold_tier_offload_min_priority"
        if key in config:
            setup = reconfigured(setup, {key: config[key] + self.shift})
        super().__init__(setup)


@fault("least-priority-is-not-offloaded", "RETAIN-3", _OFFLOADED.format(50))
class LeastPriorityIsNotOffloaded(Shifted):
    """A page is offloaded only above `cold_tier_offload_min_priority`, and not at it."""

    shift = 1


@fault("every-priority-is-offloaded", "RETAIN-3", _OFFLOADED.format(49))
class EveryPriorityIsOffloaded(Shifted):
    """`cold_tier_offload_min_priority` is ignored."""

    shift = -100


class Reranging(Hooked):
    """Runs each request with other retention ranges than it was given."""

    def admit(self, request: protocol.Request) -> int | protocol.Admission:
        ranges = filter(None, (self.changed(item, request) for item in request.retention))
        return super().admit(replace(request, retention=list(ranges)))

    def changed(self, item: RetentionRange, request: protocol.Request) -> RetentionRange | None:
        raise NotImplementedError


@fault(
    "first-range-covers-the-request",
    "RETAIN-4",
    "head_of_a_prompt_outlives_newer_prompts[block=4,edge=0,rest=low]",
)
class FirstRangeCoversTheRequest(Reranging):
    """The priority of the first retention range is taken for that of the whole request."""

    def changed(self, item: RetentionRange, request: protocol.Request) -> RetentionRange | None:
        return replace(item, stop=None) if item is request.retention[0] else None


@fault(
    "range-is-rounded-down",
    "RETAIN-4",
    "head_of_a_prompt_outlives_newer_prompts[block=4,edge=1,rest=unnamed]",
)
class RangeIsRoundedDown(Reranging):
    """A block that a retention range ends in does not get its priority."""

    def changed(self, item: RetentionRange, request: protocol.Request) -> RetentionRange | None:
        stop = item.stop and item.stop // self.block * self.block
        return replace(item, stop=stop) if stop is None or stop > item.start else None


@fault("reply-has-no-priority", "RETAIN-4", "reply_has_a_priority_of_its_own[priority=90]")
class ReplyHasNoPriority(Reranging):
    """Retention ranges are applied to the prompt's blocks, and the reply's is forgotten."""

    def changed(self, item: RetentionRange, request: protocol.Request) -> RetentionRange | None:
        return item if item.stop else None


@fault("priority-never-runs-out", "RETAIN-5", "priority_runs_out[priority=90,waited=61,held=120]")
class PriorityNeverRunsOut(Reranging):
    """Durations are ignored."""

    def changed(self, item: RetentionRange, request: protocol.Request) -> RetentionRange | None:
        return replace(item, seconds=None)


@fault("low-priority-never-rises", "RETAIN-5", "priority_runs_out[priority=10,waited=61,held=0]")
class LowPriorityNeverRises(Reranging):
    """Only a priority above the default runs out."""

    def changed(self, item: RetentionRange, request: protocol.Request) -> RetentionRange | None:
        return item if item.priority > DEFAULT_PRIORITY else replace(item, seconds=None)


@fault(
    "duration-counts-from-admission",
    "RETAIN-5",
    "priority_runs_out[priority=10,waited=59,held=120]",
)
class DurationCountsFromAdmission(Hooked):
    """The time for which a request runs is taken off the duration of its priorities."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._now = 0

    def set_time(self, seconds: int) -> None:
        for request in self.live.values():
            for item in request.retention:
                if item.seconds:
                    left = max(item.seconds - (seconds - self._now), 0.001)
                    object.__setattr__(item, "seconds", left)
        self._now = seconds
        super().set_time(seconds)


@fault(
    "expired-page-is-dropped",
    "RETAIN-5",
    "page_stays_cached_when_its_priority_runs_out[priority=90]",
)
class ExpiredPageIsDropped(Hooked):
    """A page whose priority runs out leaves the cache."""

    def set_time(self, seconds: int) -> None:
        before = [group.pool.priorities.copy() for group in self.groups]
        super().set_time(seconds)
        for group, priorities in zip(self.groups, before, strict=True):
            has_expired = group.pool.priorities != priorities
            self.unindex(group, np.flatnonzero(has_expired & (group.pool.locks == 0)))


@fault("hit-resets-the-priority", "RETAIN-6", "hit_keeps_or_renews_a_priority[again=plain]")
class HitResetsThePriority(Hooked):
    """The blocks of a hit take the priority of the new request, even if it names none."""

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        for group in self.groups:
            group.pool.priorities[held(request, group)] = 0
        return branch


@fault("hit-renews-no-duration", "RETAIN-6", "hit_keeps_or_renews_a_priority[again=renewing]")
class HitRenewsNoDuration(Reranging):
    """Retention ranges are applied only to the blocks that a request computes itself."""

    def changed(self, item: RetentionRange, request: protocol.Request) -> RetentionRange | None:
        start = max(item.start, self.probe(request.scope, request.tokens[:-1], request.media))
        return replace(item, start=start) if item.stop is None or start < item.stop else None


@fault(
    "duration-outlives-its-block",
    "RETAIN-6",
    "page_forgets_the_duration_of_its_last_block[priority=90]",
)
class DurationOutlivesItsBlock(Expiring):
    """An evicted page keeps its deadline, which then ends the priority of its next block."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.keep_durations_of_reused_pages()


@fault(
    "nothing-is-written-through",
    "RETAIN-7",
    "page_that_goes_to_the_host_is_copied_to_disk[block=4,edge=0]",
)
class NothingIsWrittenThrough(Misconfigured):
    """`disk_write_through` is ignored."""

    overrides: ClassVar[dict[str, Any]] = {"disk_write_through": False}


@fault(
    "copy-is-never-written", "KV-1", "page_that_goes_to_the_host_is_copied_to_disk[block=4,edge=1]"
)
class CopyIsNeverWritten(Copying):
    """A page counts as copied to disk once it has a place there, and the write is lost."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.skip_writing_through()


@fault(
    "restored-page-leaves-the-disk",
    "RETAIN-7",
    "restored_page_keeps_its_place_on_disk[shape=llama]",
)
class RestoredPageLeavesTheDisk(Misconfigured):
    """`disk_keep_copy_after_restore` is ignored."""

    overrides: ClassVar[dict[str, Any]] = {"disk_keep_copy_after_restore": False}


@fault("copy-outlives-its-block", "KV-1", "block_with_a_copy_is_taken_over[disk=64]")
class CopyOutlivesItsBlock(Copying):
    """A page that leaves the cache keeps its copy on disk, which then stands for new contents."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.keep_copies_of_withdrawn_pages()


@fault("suspension-trusts-an-old-copy", "KV-1", "request_writes_between_two_suspensions")
class SuspensionTrustsAnOldCopy(Copying):
    """A suspended request's pages are not written to disk if they have copies, however old."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.trust_copies_of_suspended_pages()


@fault("every-copy-is-protected", "RETAIN-8", "unprotected_copies_make_room_first")
class EveryCopyIsProtected(Misconfigured):
    """`disk_protected_copy_fraction` is ignored."""

    overrides: ClassVar[dict[str, Any]] = {"disk_protected_copy_fraction": 1.0}
