"""Counts of reused and allocated blocks, and of hits on snapshots of recurrent state."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kvref.group import Group
from kvref.request import Request


@dataclass(frozen=True)
class Stats:
    """The counts for one request or one iteration. Blocks are summed over the attention groups.

    The `snapshot_` counts stay 0 unless the model has recurrent layers.
    """

    full_reused_blocks: int = 0
    partial_reused_blocks: int = 0
    missed_blocks: int = 0
    """Blocks allocated for a prompt's tokens."""
    gen_alloc_blocks: int = 0
    """Blocks allocated for generated tokens."""
    copied_blocks: int = 0
    """Blocks allocated for a private copy of a partly matched block."""
    snapshot_hits: int = 0
    snapshot_misses: int = 0
    snapshot_aligned_hits: int = 0
    """The snapshot hits that end on a block boundary."""
    snapshot_reused_tokens: int = 0
    snapshot_unreused_tokens: int = 0

    @property
    def reused_blocks(self) -> int:
        return self.full_reused_blocks + self.partial_reused_blocks

    @property
    def alloc_blocks(self) -> int:
        return self.missed_blocks + self.gen_alloc_blocks + self.copied_blocks

    @property
    def hit_rate(self) -> float:
        return self.reused_blocks / max(1, self.reused_blocks + self.missed_blocks)


class StatsBook:
    """Collects the counts, and publishes each only once its step has run.

    Until then a count is in its request's `pending` list, so that a reverted step counts nothing.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self._tokens_per_block = groups[0].tokens_per_block
        self._attention = [group for group in groups if not group.kind.is_recurrent]
        self._has_state = len(self._attention) < len(groups)
        self._iteration: Counter[str] = Counter()

    def looked_up(self, request: Request) -> None:
        """Count the hit that the request has just been given, in place of any pending counts."""
        hit = request.history
        whole_blocks, offset = divmod(hit, self._tokens_per_block)
        full_reused = sum(whole_blocks - len(group.stale(hit)) for group in self._attention)
        partial_reused = len(self._attention) if offset else 0
        counts = {"full_reused_blocks": full_reused, "partial_reused_blocks": partial_reused}
        if self._has_state:
            if hit:
                counts["snapshot_hits"] = 1
            else:
                counts["snapshot_misses"] = 1
            is_aligned_hit = hit > 0 and offset == 0
            counts["snapshot_aligned_hits"] = 1 if is_aligned_hit else 0
            counts["snapshot_reused_tokens"] = hit
            counts["snapshot_unreused_tokens"] = len(request.tokens) - hit
        request.pending = [(hit, counts)]

    def copied(self, request: Request) -> None:
        """Count the copy of a partly matched block. Like the copy, the count survives a revert."""
        request.pending.append((request.history, {"copied_blocks": len(self._attention)}))

    def allocated(self, request: Request, start: int, stop: int, pages: Sequence[int]) -> None:
        """Count new pages for the tokens at `[start, stop)`. `pages` has a number by group."""
        blocks = sum(pages[group.index] for group in self._attention)
        if blocks:
            name = "missed_blocks" if start < request.expected_prompt_length else "gen_alloc_blocks"
            request.pending.append((stop, {name: blocks}))

    def publish(self, request: Request) -> None:
        """Add the pending counts of steps that have run to the request's and iteration's totals."""
        while request.pending:
            position, counts = request.pending[0]
            if position > request.history:
                break
            del request.pending[0]
            for name, count in counts.items():
                request.totals[name] = request.totals.get(name, 0) + count
                self._iteration[name] += count

    def revert(self, request: Request) -> None:
        """Drop the pending counts for positions that the request no longer has reserved."""
        request.pending = [
            (position, counts)
            for position, counts in request.pending
            if position <= request.reserved
        ]

    def take_iteration(self) -> Stats:
        """Return the counts that were published since the last call, and start again from 0."""
        counts = self._iteration
        self._iteration = Counter()
        return Stats(**counts)
