"""Window pages that go too early or too late, and hits that lack them."""

from collections import defaultdict
from collections.abc import Hashable

from kvconform.faults.bases import held
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvconform.protocol import Reason, Setup
from kvref.group import Group, blocks_for
from kvref.pages import NO_PAGE, Pages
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
    "hit_at_every_length[shape=two-windows,edge=0,policy=per_request]",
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
    "S3",
    "PAGE-1",
    "windows_and_states_slide_through_prefill_and_decode[shape=gemma,block=4,chunk=short]",
    "vllm#51756",
)
class WindowAppliesToFullLayers(Hooked):
    """Full-attention layers lose the pages that have left another layer's window."""

    def advance(self, request: Request, history: int) -> None:
        super().advance(request, history)
        for group in self.groups if self.windows else ():
            if not group.stale(history):
                request.table.drop(group, self.windows[0].stale(history))


@fault(
    "S4",
    "PAGE-1",
    "windows_and_states_slide_through_prefill_and_decode[shape=gemma,block=4,chunk=short]",
    "transformers#37574, transformers#38046",
)
class WindowMovesEarly(Hooked):
    """The window moves on one token too soon."""

    def dropped(self, group: Group, history: int) -> range:
        return group.stale(history + 1)

    def advance(self, request: Request, history: int) -> None:
        super().advance(request, history)
        for group in self.windows:
            request.table.drop(group, self.dropped(group, history))


@fault(
    "S6",
    "PAGE-1",
    "windows_and_states_slide_through_prefill_and_decode[shape=sinks,block=4,chunk=short]",
    "mlxcel#759",
)
class SinksAreTrimmed(WindowMovesEarly):
    """The sink pages go with those that have left the window."""

    def dropped(self, group: Group, history: int) -> range:
        return range(stale.stop if (stale := group.stale(history)) else 0)


@fault(
    "S7",
    "PAGE-1",
    "windows_and_states_slide_through_prefill_and_decode[shape=short-window,block=4,chunk=whole]",
    "sglang#29860",
)
class FreeBoundaryIsRoundedUp(WindowMovesEarly):
    """With a window shorter than a block, the freed range reaches into the newest block."""

    def dropped(self, group: Group, history: int) -> range:
        unread = group.kind.unread(history)
        if not unread or history - unread.stop >= self.block - 1:
            return range(0)
        return range(group.stale(history).start, blocks_for(unread.stop, self.block))


@fault(
    "window-is-never-freed",
    "HYB-3",
    "memory_stays_flat_in_a_long_request[shape=sinks,policy=per_request]",
)
class WindowIsNeverFreed(Hooked):
    """Pages that leave the window in decode are held until the request ends."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._hoard: dict[Hashable, list[tuple[Group, Pages]]] = defaultdict(list)

    def advance(self, request: Request, history: int) -> None:
        for group in self.windows if history > request.prompt_length else ():
            group.pool.lock(pages := held(request, group, group.stale(history)))
            self._hoard[request.id].append((group, pages))
        super().advance(request, history)

    def release(self, request: str, reason: Reason) -> None:
        for group, pages in self._hoard.pop(request, ()):
            group.pool.unlock(pages)
        super().release(request, reason)


@fault(
    "window-ignores-sharers",
    "PAGE-4",
    "sharers_decode_past_a_common_window_or_state[shape=gemma,edge=0,policy=per_request]",
)
class WindowIgnoresSharers(Hooked):
    """A page that leaves one request's window is let go of for all."""

    def advance(self, request: Request, history: int) -> None:
        for group in self.windows:
            group.pool.locks[held(request, group, group.stale(history))] = 1
        super().advance(request, history)


@fault(
    "snapshot-keeps-every-window",
    "SNAP-1",
    "shorter_prefix_has_no_window[shape=gemma,block=4,edge=0]",
)
class SnapshotKeepsEveryWindow(Hooked):
    """A minimum snapshot keeps the window pages of the whole prompt."""

    def advance(self, request: Request, history: int) -> None:
        whole = min(history, request.prompt_length) // self.block * self.block
        if self.windows and self.policy.min_snapshot and whole > request.committed:
            self.commit(request, whole, copy_tail=False)
        super().advance(request, history)
