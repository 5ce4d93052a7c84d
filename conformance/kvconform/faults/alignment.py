"""Recurrent models whose chunks meet the ends of blocks in the wrong way."""

from typing import ClassVar

from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import Variant, fault
from kvconform.faults.variants import WITHOUT_POLICIES
from kvref.request import Request


class AlignsChunks(Hooked):
    """Indexes the state of each whole block of a prompt, so a chunk ends where its block does."""

    declares: ClassVar = {"retention": "unspecified"}

    @property
    def aligns(self) -> bool:
        return bool(self.states) and self.reuses

    def last_snapshot(self, request: Request) -> int:
        """With speculation a prompt's last whole block is left to the draft model."""
        blocks = request.prompt_length // self.block - (self.setup.max_drafts > 0)
        return max(0, blocks) * self.block

    def chunk_end(self, request: Request, start: int, stop: int) -> int:
        if start % self.block:
            stop = min(stop, start - start % self.block + self.block)
        if start < self.last_snapshot(request):
            stop = min(stop, self.last_snapshot(request))
        boundary = stop - stop % self.block
        return boundary if start < boundary and stop < request.prompt_length else stop

    def grant(self, request: Request, count: int) -> range | None:
        start = max(request.reserved, request.history + request.external)
        if self.aligns and start < request.prompt_length:
            request.commit_points = ()
            stop = min(start + count, request.prompt_length)
            count = self.chunk_end(request, start, stop) - start
        return super().grant(request, count)

    def advance(self, request: Request, history: int) -> None:
        start = request.history + request.external
        boundary = start - start % self.block + self.block
        is_left_behind = start % self.block and boundary < history <= request.prompt_length
        if self.aligns and is_left_behind:
            self.commit(request, boundary, copy_tail=False)
        super().advance(request, history)

    def commit_end(self, request: Request, *, closing: bool) -> int:
        if not self.aligns:
            return super().commit_end(request, closing=closing)
        is_in_prompt = request.history <= request.prompt_length
        return request.history - request.history % self.block if is_in_prompt else 0


@fault(
    "state-inside-a-block-is-indexed-as-its-end",
    "HYB-2",
    "hit_at_every_length[shape=mamba-hybrid,edge=1,chunk=short,max_drafts=3]",
    "vllm#47861",
    Variant("aligns-chunks", AlignsChunks, WITHOUT_POLICIES.lacks),
)
class StateInsideABlockIsIndexedAsItsEnd(AlignsChunks):
    """Chunks past the last snapshot are not cut, and with drafts a whole block lies there."""

    def chunk_end(self, request: Request, start: int, stop: int) -> int:
        is_past = start >= self.last_snapshot(request)
        return stop if is_past else super().chunk_end(request, start, stop)


@fault(
    "replay-empties-the-next-shared-page",
    "SNAP-2",
    "fork_computes_shared_blocks_again[shape=mamba-hybrid,ended=on,aborts=on]",
)
class ReplayEmptiesTheNextSharedPage(Hooked):
    """A chunk that is computed again marks the cached attention page after it as empty."""

    def advance(self, request: Request, history: int) -> None:
        super().advance(request, history)
        if self.states and history < request.prompt_length:
            block = history // self.block
            table = self.indexed(request, request.prompt_length)
            for group in self.groups:
                if not group.frees_blocks:
                    self.unindex(group, table[group.index, block : block + 1])
