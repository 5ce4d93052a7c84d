"""Lookups that miss what is cached."""

from collections import defaultdict
from dataclasses import replace
from typing import Any, ClassVar

from kvconform import protocol
from kvconform.faults.bases import Misconfigured, Shortsighted, common_length, window_sizes
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvconform.protocol import Admission, Scope, Setup
from kvref.layers import Compressed
from kvref.request import Request


@fault("never-hits", "REUSE-3", "repeated_prompt_hits[block=4,chunk=block,edge=0,partial=on]")
class NeverHits(Shortsighted):
    """Reuse is declared, and no lookup finds anything."""

    def horizon(self, lookup: protocol.Request) -> int:
        return 0


@fault(
    "fork-is-a-miss",
    "POLICY-3",
    "fork_hits_up_to_the_fork[block=4,edge=0,policy=per_request,partial=off]",
)
class ForkIsAMiss(Shortsighted):
    """A prompt hits only if every one of its whole blocks is cached."""

    def horizon(self, lookup: protocol.Request) -> int:
        length = len(lookup.tokens)
        return length if self.true_hit(lookup) >= length - length % self.block else 0


@fault(
    "scoped-requests-never-hit",
    "SCOPE-2",
    "near_scopes_share_only_when_equal[scopes=salt,block=1,partial=on]",
)
class ScopedRequestsNeverHit(Shortsighted):
    """Scopes are kept apart by turning reuse off for them."""

    def horizon(self, lookup: protocol.Request) -> int:
        return len(lookup.tokens) if lookup.scope == Scope() else 0


@fault(
    "hit-stops-at-media",
    "MEDIA-2",
    "images_behind_equal_placeholders[block=4,edge=0,blocks=2,partial=on]",
)
class HitStopsAtMedia(Shortsighted):
    """No hit reaches into or past an image."""

    def horizon(self, lookup: protocol.Request) -> int:
        return min([len(lookup.tokens), *(item.start for item in lookup.media)])


@fault(
    "partial-hit-is-rounded-down",
    "PART-1",
    "fork_inside_a_whole_block[block=4,at=last,live=off,policy=all_reusable]",
)
class PartialHitIsRoundedDown(Misconfigured):
    """Partial reuse is declared, and is never on."""

    overrides: ClassVar[dict[str, Any]] = {"enable_partial_reuse": False}


@fault(
    "search-stops-at-a-gap", "HYB-2", "hit_at_every_length[shape=gemma,edge=-1,policy=per_request]"
)
class SearchStopsAtAGap(Shortsighted):
    """The search ends at the first block boundary at which some group cannot resume."""

    def horizon(self, lookup: protocol.Request) -> int:
        ends = range(self.block, len(lookup.tokens) + 1, self.block)
        return next((n - 1 for n in ends if self.true_hit(lookup, n) < n), len(lookup.tokens))


class Siblings(Shortsighted):
    """Knows the blocks that follow each prefix, in the order in which they came."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._children: dict[tuple[int, ...], list[list[int]]] = defaultdict(list)

    def children(self, prefix: list[int]) -> list[list[int]]:
        return self._children[tuple(prefix)]

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        tokens = request.tokens[:end].tolist()
        for start in range(request.committed // self.block * self.block, end, self.block):
            siblings, block = self.children(tokens[:start]), tokens[start : start + self.block]
            if len(block) == self.block and block not in siblings:
                siblings.append(block)
        super().commit(request, end, copy_tail=copy_tail)


@fault(
    "block-has-two-children",
    "REUSE-3",
    "branches_at_every_depth_all_stay_reusable[block=4,partial=on]",
)
class BlockHasTwoChildren(Siblings):
    """Only the first two blocks that follow a prefix are found."""

    fan_out = 2

    def horizon(self, lookup: protocol.Request) -> int:
        tokens = lookup.tokens
        for start in range(0, len(tokens), self.block):
            if tokens[start : start + self.block] in self.children(tokens[:start])[self.fan_out :]:
                return start
        return len(tokens)


@fault("block-has-64-children", "REUSE-3", "one_prefix_with_many_continuations[block=1]")
class BlockHasSixtyFourChildren(BlockHasTwoChildren):
    """Only the first 64 blocks that follow a prefix are found."""

    fan_out = 64


@fault(
    "first-partial-match-wins",
    "PART-1",
    "longest_of_several_partial_matches_wins[block=16,order=012,policy=per_request]",
)
class FirstPartialMatchWins(Siblings):
    """Of several blocks that begin as the prompt does, the oldest is taken, not the best."""

    def horizon(self, lookup: protocol.Request) -> int:
        start = self.true_hit(lookup) // self.block * self.block
        rest = lookup.tokens[start:]
        for block in self.children(lookup.tokens[:start]):
            if block[:1] == rest[:1]:
                return start + common_length(rest, block)
        return len(lookup.tokens)


@fault("media-table-fills-up", "MEDIA-2", "stream_of_images_turns_the_cache_over[block=4]")
class MediaTableFillsUp(Hooked):
    """Only the first 32 pieces of media are ever recognised again."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._known: set[bytes] = set()

    def admit(self, request: protocol.Request) -> int | Admission:
        for item in request.media:
            if len(self._known) < 32:
                self._known.add(item.digest)
        media = [
            item
            if item.digest in self._known
            else replace(item, digest=item.digest + request.id.encode())
            for item in request.media
        ]
        return super().admit(replace(request, media=media))


@fault(
    "compressed-hit-is-counted-in-entries",
    "HYB-2",
    "chat_with_repeats_and_forks[shape=deepseek-v4,block=16,policy=per_request]",
    "vllm-ascend#13330",
)
class CompressedHitCountedInEntries(Shortsighted):
    """In a model of several groups, a compressed group's hit is counted in entries, not tokens."""

    def horizon(self, lookup: protocol.Request) -> int:
        ratios = [g.kind.ratio for g in self.groups if isinstance(g.kind, Compressed)]
        if len(self.groups) == 1 or max(ratios, default=1) == 1:
            return len(lookup.tokens)
        return self.true_hit(lookup) // max(ratios) // self.block * self.block


@fault(
    "hit-within-the-first-window-is-dropped",
    "HYB-2",
    "chat_with_repeats_and_forks[shape=near-sinks,block=16,policy=per_request]",
    "llama.cpp#21510",
)
class MissesWithinTheFirstWindow(Shortsighted):
    """Wants a window to begin strictly before a threshold that is clamped at 0, so a hit that is
    no longer than the window is thrown away."""

    def horizon(self, lookup: protocol.Request) -> int:
        windows = window_sizes(self.setup)
        if windows and 0 < self.true_hit(lookup) <= min(windows):
            return 0
        return len(lookup.tokens)
