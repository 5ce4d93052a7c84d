"""Wrong counts and events."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from itertools import compress

import numpy as np

from kvconform import protocol
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvconform.faults.variants import DECLARES_LITTLE, DeclaresLittle
from kvconform.protocol import Admission, Reason, Setup
from kvref.pages import NO_PAGE
from kvref.request import Request

Events = list[protocol.Stored | protocol.Removed]


@fault(
    "T1",
    "STAT-2",
    "refused_and_withdrawn_requests_count_nothing[shape=llama]",
    "vllm#43736, vllm#48860",
)
class HitCountsAtLookup(Hooked):
    """A hit is counted when it is looked up, whether or not the request runs."""

    def admit(self, request: protocol.Request) -> int | Admission:
        if isinstance(answer := super().admit(request), int):
            self.stats.publish(self.live[request.id])
        return answer


@fault(
    "T3",
    "PAGE-4",
    "shared_prefix_outlives_either_owner[block=4,leaver=bob,policy=per_request]",
    "sglang#35270",
)
class SharedPagesCountTwice(Hooked):
    """A page that was shared counts twice once it is idle."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._shared = np.zeros(self.groups[0].pool.total, np.bool_)

    def usage(self) -> list[protocol.Usage]:
        pool, (first, *others) = self.groups[0].pool, super().usage()
        self._shared = (self._shared | (pool.locks > 1)) & pool.cached
        twice = int((self._shared & (pool.locks == 0)).sum())
        return [replace(first, cached=first.cached + twice), *others]


@fault(
    "generation-counts-as-a-miss",
    "STAT-1",
    "blocks_are_counted_as_they_are_used[shape=gemma,edge=0]",
)
class GenerationCountsAsAMiss(Hooked):
    """Blocks for generated tokens are counted as misses."""

    def take_stats(self) -> protocol.Stats:
        stats = super().take_stats()
        missed = stats.missed_blocks + stats.gen_alloc_blocks
        return replace(stats, missed_blocks=missed, gen_alloc_blocks=0)


@fault(
    "partial-hit-counts-as-whole",
    "STAT-1",
    "blocks_are_counted_as_they_are_used[shape=gemma,edge=0]",
)
class PartialHitCountsAsWhole(Hooked):
    """A partly matched block is counted among the whole ones."""

    def take_stats(self) -> protocol.Stats:
        stats = super().take_stats()
        return replace(stats, full_reused_blocks=stats.reused_blocks, partial_reused_blocks=0)


@fault(
    "stale-blocks-count-as-reused",
    "STAT-1",
    "blocks_are_counted_as_they_are_used[shape=gemma,edge=0]",
)
class StaleBlocksCountAsReused(Hooked):
    """The blocks of a hit that have left the window are counted as reused."""

    def admit(self, request: protocol.Request) -> int | Admission:
        if isinstance(answer := super().admit(request), int):
            stale = sum(len(group.stale(answer)) for group in self.windows)
            self.live[request.id].pending.append((answer, {"full_reused_blocks": stale}))
        return answer


@fault("revert-keeps-its-counts", "STAT-2", "reverted_steps_count_nothing[shape=llama,edge=0]")
class RevertKeepsItsCounts(Hooked):
    """A reservation is counted although it is reverted."""

    def revert(self, granted: Mapping[str, range]) -> None:
        for live in map(self.live.__getitem__, granted):
            live.pending = [(0, counts) for _, counts in live.pending]
            self.stats.publish(live)
        super().revert(granted)


@fault(
    "snapshot-misses-are-not-counted",
    "STAT-3",
    "blocks_are_counted_as_they_are_used[shape=three-kinds,edge=0]",
)
class SnapshotMissesAreNotCounted(Hooked):
    """A request that finds no snapshot counts nothing."""

    def take_stats(self) -> protocol.Stats:
        return replace(super().take_stats(), snapshot_misses=0)


@fault(
    "removals-are-silent",
    "EVENT-1",
    "mirror_follows_stores_and_evictions[block=4,policy=per_request]",
)
class RemovalsAreSilent(Hooked):
    """No removal is announced."""

    def take_events(self) -> Events:
        return [event for event in super().take_events() if isinstance(event, protocol.Stored)]


@fault("duplicate-announces-a-removal", "EVENT-1", "mirror_follows_duplicates[block=1]")
class DuplicateAnnouncesARemoval(Hooked):
    """Freeing a duplicate announces the removal of its block, which is still cached."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._removals: Events = []

    def release(self, request: str, reason: Reason) -> None:
        live, pool = self.live[request], self.groups[0].pool
        hashes = live.block_hashes(live.committed // self.block * self.block, self.block)
        for page, digest in zip(live.table.pages[0], hashes, strict=False):
            if page != NO_PAGE and not pool.cached[page]:
                self._removals.append(protocol.Removed(0, [digest % 2**64]))
        super().release(request, reason)

    def take_events(self) -> Events:
        removals, self._removals = self._removals, []
        return super().take_events() + removals


@fault(
    "T4",
    "EVENT-2",
    "mirror_follows_stores_and_evictions[shape=gemma,policy=per_request]",
    "vllm#44451",
)
class EventSkipsBlocks(Hooked):
    """A stored event leaves out the ids of the blocks without a page, and keeps their tokens."""

    def take_events(self) -> Events:
        return [
            replace(event, blocks=list(compress(event.blocks, event.has_page)), has_page=None)
            if isinstance(event, protocol.Stored) and event.has_page
            else event
            for event in super().take_events()
        ]


@fault("T5", "EVENT-2", "events_keep_scopes_and_media_apart[block=4]", "sglang#24568, sglang#30827")
class EventIdsOmitTheSalt(Hooked):
    """The ids in events ignore the salt, which the index honours."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._ids: dict[Hashable, Hashable] = {None: None}

    def take_events(self) -> Events:
        return [self._renamed(event) for event in super().take_events()]

    def _renamed(
        self, event: protocol.Stored | protocol.Removed
    ) -> protocol.Stored | protocol.Removed:
        if isinstance(event, protocol.Stored):
            event = replace(event, parent=(parent := self._ids[event.parent]))
            for index, name in enumerate(event.blocks):
                tokens = event.tokens[index * self.block : (index + 1) * self.block]
                unsalted = hash((parent, event.scope.lora_id, *event.media, *tokens))
                parent = self._ids.setdefault(name, unsalted)
        return replace(event, blocks=[self._ids[name] for name in event.blocks])


@fault(
    "quirk-is-not-declared",
    "TRAIT-1",
    "windows_and_states_slide_through_prefill_and_decode[shape=gemma,block=1,chunk=short]",
    base=DECLARES_LITTLE,
)
class QuirkIsNotDeclared(DeclaresLittle):
    """A last prompt token that is computed alone counts as generation, and no trait says so."""

    def look_up(self, request: Request) -> int:
        request.expected_prompt_length = len(request.tokens) - 1
        return super().look_up(request)
