"""Counts of blocks and snapshots. They stay pending until their step has really run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kvref.group import Group
from kvref.request import Request


@dataclass(frozen=True)
class Stats:
    """Blocks are counted in each attention group, and summed."""

    full_reused_blocks: int = 0
    partial_reused_blocks: int = 0
    missed_blocks: int = 0
    """Allocated for a prompt's tokens."""
    gen_alloc_blocks: int = 0
    """Allocated for generated tokens."""
    copied_blocks: int = 0
    """Allocated for a private copy of a partly matched block."""
    snapshot_hits: int = 0
    snapshot_misses: int = 0
    snapshot_aligned_hits: int = 0
    """The hits that end on a block boundary."""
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
    """A request's pending counts each wait for its history to pass a position."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._tokens_per_block = groups[0].tokens_per_block
        self._attention = [group for group in groups if not group.kind.is_recurrent]
        self._has_state = len(self._attention) < len(groups)
        self._iteration: Counter[str] = Counter()

    def looked_up(self, request: Request) -> None:
        hit = request.history
        whole, offset = divmod(hit, self._tokens_per_block)
        counts = {
            "full_reused_blocks": sum(whole - len(group.stale(hit)) for group in self._attention),
            "partial_reused_blocks": len(self._attention) * bool(offset),
        }
        if self._has_state:
            counts["snapshot_hits" if hit else "snapshot_misses"] = 1
            counts["snapshot_aligned_hits"] = int(hit > 0 and not offset)
            counts["snapshot_reused_tokens"] = hit
            counts["snapshot_unreused_tokens"] = len(request.tokens) - hit
        request.pending = [(hit, counts)]

    def copied(self, request: Request) -> None:
        """The copy stays if its step is reverted, and so does its count."""
        request.pending.append((request.history, {"copied_blocks": len(self._attention)}))

    def allocated(self, request: Request, start: int, stop: int, pages: Sequence[int]) -> None:
        """`pages` are the new ones of each group, for the tokens at `[start, stop)`."""
        if blocks := sum(pages[group.index] for group in self._attention):
            name = "missed_blocks" if start < request.expected_prompt_length else "gen_alloc_blocks"
            request.pending.append((stop, {name: blocks}))

    def publish(self, request: Request) -> None:
        """A step of the request has run."""
        pending, totals = request.pending, request.totals
        while pending and pending[0][0] <= request.history:
            for name, count in pending.pop(0)[1].items():
                totals[name] = totals.get(name, 0) + count
                self._iteration[name] += count

    def revert(self, request: Request) -> None:
        request.pending = [entry for entry in request.pending if entry[0] <= request.reserved]

    def take_iteration(self) -> Stats:
        counts, self._iteration = self._iteration, Counter()
        return Stats(**counts)
