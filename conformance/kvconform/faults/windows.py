"""Hits that lack their window pages, and cached windows that are the wrong ones."""

from kvconform.faults.bases import held, window_of
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvconform.protocol import Reason
from kvref.group import Group, blocks_for
from kvref.pages import NO_PAGE, present
from kvref.request import Request


class Overreaching(Hooked):
    """Takes the longest run of indexed blocks that it `accepts` for a hit, holes and all."""

    def accepts(self, complete: list[Group]) -> bool:
        """`complete` are the groups that have all that the next token reads."""
        return len(complete) == len(self.groups)

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        table = self.indexed(request, len(request.tokens) - 1)
        for blocks in range(table.shape[1], request.history // self.block, -1):
            length = blocks * self.block
            complete = [g for g in self.groups if NO_PAGE not in table[g.index, g.needed(length)]]
            if self.accepts(complete):
                self.start_from(request, length, table[:, :blocks])
                for group, row in request.table.rows():
                    holes = [block for block in group.needed(length) if row[block] == NO_PAGE]
                    if len(holes) <= group.pool.available:
                        row[holes] = group.pool.allocate(len(holes))
                break
        return branch


@fault(
    "S1",
    "SNAP-1",
    "hit_at_every_length[shape=two-windows,edge=-1,policy=per_request]",
    "TensorRT-LLM#10875",
)
class BestWindowDecides(Overreaching):
    """With several windows, the one with the longest hit decides for all."""

    def accepts(self, complete: list[Group]) -> bool:
        return len(self.windows) > 1 and any(group in complete for group in self.windows)


@fault(
    "S5",
    "KV-1",
    "groups_lose_different_pages_to_eviction[shape=gemma,policy=all_reusable,taken=8]",
    "mlx-vlm#1715",
)
class LostWindowIsReused(Overreaching):
    """A prefix is reused although the window at its end has been overwritten."""

    def accepts(self, complete: list[Group]) -> bool:
        return all(group in complete or group in self.windows for group in self.groups)


@fault(
    "snapshot-keeps-every-window",
    "SNAP-1",
    "shorter_prefix_has_no_window[shape=gemma,block=4,edge=-1]",
)
class SnapshotKeepsEveryWindow(Hooked):
    """A minimum snapshot keeps the window pages of the whole prompt."""

    def advance(self, request: Request, history: int) -> None:
        whole = min(history, request.prompt_length) // self.block * self.block
        if self.windows and self.policy.min_snapshot and whole > request.committed:
            self.commit(request, whole, copy_tail=False)
        super().advance(request, history)


@fault(
    "wrapped-small-window-stays-reusable",
    "KV-1",
    "hit_at_every_length[shape=two-windows,edge=-1,policy=all_reusable]",
    "TensorRT-LLM#2983",
)
class WrappedSmallWindowStaysReusable(Hooked):
    """Window pages are recycled in a ring, and only the widest layer is asked whether it wrapped.
    So a sequence that wrapped just the narrower ones is cached with later KV in early blocks."""

    def release(self, request: str, reason: Reason) -> None:
        live = self.live[request]
        length = live.settled
        if any(not group.frees_blocks or length <= window_of(group) for group in self.attention):
            for group in self.windows:
                self._wrap(live, group, length)
        super().release(request, reason)

    def _wrap(self, request: Request, group: Group, length: int) -> None:
        """Give each stale block the contents that its place in the ring would have by now."""
        pool, cached = group.pool, self.indexed(request, length)[group.index]
        ring, last = blocks_for(window_of(group), self.block), (length - 1) // self.block
        for block in group.stale(length):
            latest = last - (last - block) % ring
            source, target = held(request, group, range(latest, latest + 1)), cached[block:][:1]
            if len(source) and len(present(target)) and not pool.locks[target].any():
                self.plan_copy(group, source, target)
