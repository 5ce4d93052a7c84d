"""Valid managers that make each choice as TensorRT-LLM's manager V2 ("upstream") makes it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from kvconform import protocol
from kvconform.faults.bases import (
    Deduplicating,
    cache_config,
    has_run,
    held,
    reconfigured,
    without_notices,
)
from kvconform.faults.hooks import Unscoped, Upstreamed, divert
from kvconform.faults.part_hooks import Expiring
from kvconform.faults.queueing import LooksUpWhenScheduled, WaitsForPrefixes
from kvconform.protocol import Capability
from kvref.cache import Growth
from kvref.group import blocks_for
from kvref.request import Request
from kvref.retention import split_by_range

NOT_UPSTREAM = frozenset(
    {
        Capability.BRANCH_SNAPSHOTS,
        Capability.CLOSE_CONVERSATION,
        Capability.CONFIG,
        Capability.CONFIG_1_4,
        Capability.CONNECTOR_MIXES,
        Capability.COPY_ON_PARTIAL_REUSE,
        Capability.FORK,
        Capability.PREFILL_ONLY,
        Capability.RUN_AHEAD,
    }
)
"""The capabilities that none of these variants declares."""
NEWER = frozenset(
    {
        Capability.DISK_COPIES,
        Capability.DROP_EXTENDED_TURNS,
        Capability.OFFLOAD_PRIORITY,
        Capability.RETENTION_RANGES,
        Capability.WINDOW_BRANCH_SNAPSHOTS,
    }
)
"""The capabilities that upstream has only from release 1.4 on."""


class LikeUpstream(Deduplicating, Upstreamed):
    """What upstream's releases share. `Upstreamed` adds the parts that need private names."""

    quirks: ClassVar[Sequence[protocol.Quirk]] = protocol.TRTLLM_QUIRKS
    commits_replies = False

    def __init__(self, setup: protocol.Setup) -> None:
        """Layers are grouped by their sink blocks."""
        size = setup.tokens_per_block
        layers = [replace(x, sinks=blocks_for(x.sinks, size) * size) for x in setup.layers]
        super().__init__(replace(setup, layers=layers))
        self._copied_blocks = 0
        self._has_lost_source = False
        self._conversations: dict[Request, str] = {}
        self._count_copy = divert(self.stats.copied, self.count_copy)

    def layout(self) -> protocol.Layout:
        replies = self.commits_replies and not self.policy.min_snapshot
        traits = protocol.Traits(reuses_generated=replies, eviction="lru", quirks=self.quirks)
        return replace(super().layout(), traits=traits)

    def admit(self, request: protocol.Request) -> int | protocol.Admission:
        answer = super().admit(request)
        admitted = self.live.get(request.id)
        if admitted and request.conversation and self.policy.min_snapshot:
            self._conversations[admitted] = request.conversation
        return answer

    def look_up(self, request: Request) -> int:
        """The copy of a partial block is counted at once, and never pending."""
        branch = super().look_up(request)
        if request.borrowed is not None:
            self._copied_blocks += len(self.attention)
        return branch

    def take_stats(self) -> protocol.Stats:
        copied, self._copied_blocks = self._copied_blocks, 0
        return replace(super().take_stats(), copied_blocks=copied)

    def count_copy(self, request: Request) -> None:
        if self._has_lost_source:
            request.pending.append((request.history, {"missed_blocks": len(self.attention)}))
        else:
            self._count_copy(request)

    def grant(self, request: Request, count: int) -> range | None:
        self.begin_turn_again(request)
        if span := super().grant(request, count):
            self._conversations.pop(request, None)
        return span

    def begin_turn_again(self, request: Request) -> None:
        """Each attempt to schedule a first chunk begins the turn, or warns."""
        name = self._conversations.get(request)
        if name and not request.conversation and self.policy.name == "per_conversation":
            self.conversations.begin_turn(name, request)

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        """The override of `all_reusable` is silent."""
        return without_notices(super().reserve(wanted), "policy")

    def commit_end(self, request: Request, *, closing: bool) -> int:
        end = super().commit_end(request, closing=closing)
        return end if self.commits_replies else min(end, request.prompt_length)

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        """A snapshot is copied at the first resume, even one that ends on a block boundary."""
        resumes = request.history and not has_run(request) and request.borrowed is None
        shared = [g for g in self.states if resumes and g.pool.cached[held(request, g)[0]]]
        if any(g.pool.available < 2 + len(g.pool.off_device(held(request, g))) for g in shared):
            return None
        if (block := request.borrowed) is not None:
            source = request.table.pages[0, block]
            self._has_lost_source = not self.groups[0].pool.cached[source]
        growth = super().allocate(request, length, loading=loading)
        if growth:
            for group in shared:
                snapshot, block = held(request, group)[:1], (request.history - 1) // self.block
                request.table.pages[group.index, block] = group.pool.duplicate(snapshot)[0]
                group.pool.unlock(snapshot, request.priority)
        return growth

    def advance(self, request: Request, history: int) -> None:
        """A recurrent model's history is held back, with its windows, while a point lies ahead."""
        points = request.commit_points
        if self.states and points and history < points[-1] and history not in points:
            request.history = history
            for group in self.states:
                request.table.drop(group, group.stale(history))
            self.stats.publish(request)
        else:
            super().advance(request, history)


class LikeOlderUpstream(LikeUpstream, Unscoped):
    """Before 1.4, a conversation was its id alone, and a prompt's last token was generation."""

    def admit(self, request: protocol.Request) -> int | protocol.Admission:
        answer = super().admit(request)
        if admitted := self.live.get(request.id):
            admitted.expected_prompt_length = len(request.tokens) - 1
        return answer


class LikeUpstreamQueued(LooksUpWhenScheduled, LikeOlderUpstream):
    """Looks up in `reserve`, as upstream's scheduler does."""

    def begin_turn_again(self, request: Request) -> None:
        """Nothing to do: each attempt to schedule a request admits it, which begins its turn."""


class LikeNewerUpstream(LikeUpstream, Expiring):
    """From 1.4 on, replies are reusable, and by default no priority below 30 is offloaded."""

    quirks = tuple(quirk for quirk in protocol.TRTLLM_QUIRKS if quirk != "last_prompt_token")

    def __init__(self, setup: protocol.Setup) -> None:
        key, former_key = "cold_tier_offload_min_priority", "secondary_offload_min_priority"
        if cache_config(setup).keys().isdisjoint({key, former_key}):
            setup = reconfigured(setup, {key: 30})
        super().__init__(setup)
        self.commits_replies = self.link is None

    def look_up(self, request: Request) -> int:
        """A hit ends the durations of its pages. A priority that it names replaces theirs."""
        branch = super().look_up(request)
        blocks = range(request.table.extent)
        for group in self.groups:
            self.forget_durations(group, held(request, group))
            for run, retention in split_by_range(blocks, request.retention, self.block):
                if retention:
                    group.pool.priorities[held(request, group, run)] = 0
        return branch


class LikeNewerUpstreamQueued(WaitsForPrefixes, LikeNewerUpstream):
    """Looks up in `reserve`, and waits for a prefix in flight, as upstream's scheduler does."""

    def begin_turn_again(self, request: Request) -> None:
        """Nothing to do: each attempt to schedule a request admits it, which begins its turn."""
