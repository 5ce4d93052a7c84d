"""Wrong counts of hits, misses and pages."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import ClassVar

import numpy as np

from kvconform import protocol
from kvconform.faults.bases import has_run
from kvconform.faults.hooks import Hooked
from kvconform.faults.queueing import CountsTokens
from kvconform.faults.registry import Variant, fault
from kvconform.faults.variants import COUNTS_TOKENS, DECLARES_LITTLE, DeclaresLittle
from kvconform.protocol import Admission, Setup
from kvref.request import Request, RequestId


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
    "quirk-is-not-declared",
    "STAT-1",
    "windows_and_states_slide_through_prefill_and_decode[shape=gemma,block=1,chunk=short]",
    base=DECLARES_LITTLE,
)
class QuirkIsNotDeclared(DeclaresLittle):
    """A last prompt token that is computed alone counts as generation, and no trait says so."""

    def look_up(self, request: Request) -> int:
        request.expected_prompt_length = len(request.tokens) - 1
        return super().look_up(request)


@fault(
    "own-chunks-count-as-reused",
    "STAT-1",
    "blocks_are_counted_as_they_are_used[shape=three-kinds,edge=0]",
    "sglang#2555",
)
class OwnChunksCountAsReused(Hooked):
    """Each later chunk of a prompt counts all the blocks before it as reused."""

    def grant(self, request: Request, count: int) -> range | None:
        continues = has_run(request)
        span = super().grant(request, count)
        if span and continues and span.start < request.prompt_length:
            blocks = span.start // self.block * len(self.attention)
            request.pending.append((span.stop, {"full_reused_blocks": blocks}))
        return span


@fault(
    "step-without-output-is-not-counted",
    "STAT-1",
    "blocks_are_counted_as_they_are_used[shape=three-kinds,edge=0]",
    "vllm#39566",
)
class StepWithoutOutputNotCounted(Hooked):
    """The counts of a step in which no request reaches a token to sample are thrown away."""

    def computed(self, granted: Mapping[str, range]) -> None:
        silent = all(span.stop < self.live[name].prompt_length for name, span in granted.items())
        with self.uncounted() if granted and silent else nullcontext():
            super().computed(granted)


@fault(
    "matched-blocks-count-as-reused",
    "STAT-1",
    "chat_with_repeats_and_forks[shape=mamba-hybrid,block=4,policy=per_request,partial=on]",
    "Megatron-LM#6416",
)
class CountsMatchedBlocksAsReused(Hooked):
    """On a hybrid model, a request's totals count every attention block that matched as reused,
    even those past the last snapshot, which are computed again."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._overshoot: dict[RequestId, int] = {}

    def look_up(self, request: Request) -> int:
        matched = super().look_up(request)
        self._overshoot[request.id] = matched if self.states and matched > request.history else 0
        return matched

    def request_stats(self, request: str) -> protocol.Stats:
        stats, matched = super().request_stats(request), self._overshoot[request]
        if not (matched and has_run(self.live[request])):
            return stats
        blocks = sum(matched // self.block - len(group.stale(matched)) for group in self.attention)
        return replace(
            stats, reused_blocks=blocks, full_reused_blocks=blocks, partial_reused_blocks=0
        )


class CountsLookups(Hooked):
    """Counts tokens, as vLLM does, once a request's first step has run."""

    declares: ClassVar = {"counters": ("queried_tokens", "hit_tokens")}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._lookups: dict[str, tuple[int, int]] = {}
        self._queried = self._hit = 0

    def admit(self, request: protocol.Request) -> int | Admission:
        if isinstance(hit := super().admit(request), int):
            self._lookups[request.id] = len(request.tokens), self.live[request.id].history
        return hit

    def computed(self, granted: Mapping[str, range]) -> None:
        super().computed(granted)
        for name in granted:
            self.count(name)

    def count(self, request: str) -> None:
        queried, hit = self._lookups.pop(request, (0, 0))
        self._queried, self._hit = self._queried + queried, self._hit + hit

    def take_stats(self) -> protocol.Stats:
        counts = protocol.Stats(queried_tokens=self._queried, hit_tokens=self._hit)
        self._queried = self._hit = 0
        return counts


@fault(
    "each-attempt-counts-its-tokens",
    "STAT-2",
    "refused_and_withdrawn_requests_count_nothing[shape=llama]",
    base=Variant("counts-lookups", CountsLookups),
)
class EachAttemptCountsItsTokens(CountsLookups):
    """The tokens count at every lookup, also of a request that never runs."""

    def admit(self, request: protocol.Request) -> int | Admission:
        answer = super().admit(request)
        self.count(request.id)
        return answer


@fault(
    "T2",
    "STAT-1",
    "twins_decode_alike_until_the_pool_is_full[edge=0,pages=5]",
    "vllm#25780, vllm#25787",
    COUNTS_TOKENS,
)
class OwnBlocksCountAsHits(CountsTokens):
    """A request that was preempted finds its own blocks again, and they count as a new hit."""

    def preempt(self, victim: Request) -> str:
        self.expect_a_hit(str(victim.id))
        return super().preempt(victim)
