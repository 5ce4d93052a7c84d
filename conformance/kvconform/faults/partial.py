"""Mistakes with partly matched blocks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from kvconform import protocol
from kvconform.faults.bases import Misconfigured, Shortsighted
from kvconform.faults.hooks import Hooked
from kvconform.faults.part_hooks import Superseding
from kvconform.faults.registry import fault
from kvconform.protocol import Reservation
from kvref.cache import Growth
from kvref.pages import NO_PAGE, Pages
from kvref.request import Request


@fault(
    "C1",
    "KV-2",
    "owner_decodes_on_in_a_shared_tail[block=4,blocks=0,policy=per_request]",
    "atlas#692",
)
class PartialBlockIsNotCopied(Hooked):
    """A partly matched block is shared for writing."""

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        request.borrowed = None
        return branch


@fault(
    "C2",
    "KV-2",
    "sharers_decode_past_a_common_window_or_state[shape=deepseek-v4,edge=0,policy=per_request]",
    "TensorRT-LLM#4943",
)
class CopySpillsOver(Hooked):
    """In a pool of keys alone, a copy is as long as if there were values too."""

    def reserve(self, wanted: Mapping[str, int]) -> Reservation:
        reservation = super().reserve(wanted)
        return replace(reservation, copies=[self._spilt(copy) for copy in reservation.copies])

    def _spilt(self, copy: protocol.Copy) -> protocol.Copy:
        group = self.groups[copy.pool % len(self.groups)]
        fits = max(copy.source or 0, copy.target) + 2 * copy.count <= group.pool.size * copy.count
        keys_only = all(self.setup.layers[layer].keys_only for layer in group.layers)
        return replace(copy, count=2 * copy.count) if keys_only and fits else copy


@fault(
    "C3",
    "KV-2",
    "tail_that_is_a_prefix_of_a_cached_block[block=4,policy=all_reusable]",
    "TensorRT-LLM#12306",
)
class TailIsSwappedForAWholeBlock(Hooked):
    """Committing a tail switches its owner to a cached block that begins alike."""

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        super().commit(request, end, copy_tail=copy_tail)
        block, offset = divmod(end, self.block)
        theirs = self.committed_pages(request)[0, block:]
        ours, pool = request.table.pages[0, block : block + 1], self.groups[0].pool
        if offset and not copy_tail and len(theirs) and theirs[0] != ours[0]:
            pool.lock(theirs)
            pool.unlock(ours)
            ours[:] = theirs


@fault("tail-never-grows", "PART-1", "tail_grows_turn_by_turn[block=4,policy=per_request]")
class TailNeverGrows(Hooked):
    """Tokens that extend a committed partial block are dropped, unless they complete it."""

    def commit_end(self, request: Request, *, closing: bool) -> int:
        end = super().commit_end(request, closing=closing)
        same_block = end // self.block == request.committed // self.block
        return 0 if same_block and request.committed % self.block else end


@fault("copy-is-required", "PAGE-5", "prompt_that_fills_the_pool_comes_twice[block=4]")
class CopyIsRequired(Hooked):
    """A partial hit waits for a page to copy into, even in a pool that it fills itself."""

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        if request.borrowed is not None and not self.groups[0].pool.available:
            return None
        return super().allocate(request, length, loading=loading)


@fault(
    "partial-switch-is-ignored",
    "PART-2",
    "hits_end_on_boundaries_without_partial_reuse[block=4,at=last,policy=per_request]",
)
class PartialSwitchIsIgnored(Misconfigured):
    """Hits end inside blocks, whatever `enable_partial_reuse` says."""

    overrides: ClassVar[dict[str, Any]] = {"enable_partial_reuse": True}


@fault("copy-switch-is-ignored", "PART-3", "busy_block_is_not_copied[block=4]")
class CopySwitchIsIgnored(Misconfigured):
    """Partly matched blocks are copied, whatever `copy_on_partial_reuse` says."""

    overrides: ClassVar[dict[str, Any]] = {"copy_on_partial_reuse": True}


@fault(
    "takeover-stays-indexed",
    "KV-1",
    "takeover_leaves_no_stale_continuation[block=4,policy=per_request]",
)
class TakeoverStaysIndexed(Hooked):
    """A block that is taken over keeps its entry for the tokens that it used to hold."""

    def take_over(self, request: Request, block: int) -> None:
        request.borrowed, request.committed = None, block * self.block


@fault("takeover-never-happens", "PART-3", "idle_block_is_taken_over[block=4,extra=0]")
class TakeoverNeverHappens(Shortsighted):
    """With copies off, hits end on block boundaries even where the next block is idle."""

    def horizon(self, lookup: protocol.Request) -> int:
        if self.backend.llm_args.kv_cache_config.copy_on_partial_reuse:
            return len(lookup.tokens)
        return self.true_hit(lookup) // self.block * self.block


@fault(
    "longer-sibling-discards-an-endpoint",
    "SNAP-2",
    "chat_with_repeats_and_forks[shape=mamba-hybrid,block=4,policy=all_reusable,partial=on]",
    "TensorRT-LLM#17122",
)
class LongerSiblingDiscardsAnEndpoint(Superseding):
    """A cached partial block is replaced by a longer one that begins alike even if that has no
    window page or state, so nothing can resume at the partial block's end any more."""

    def supersedes(self, pages: Pages) -> bool:
        return NO_PAGE in pages or super().supersedes(pages)
