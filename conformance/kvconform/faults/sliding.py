"""Window pages that a running request gives back too early or too late."""

from collections.abc import Mapping

import numpy as np

from kvconform import protocol
from kvconform.faults.bases import Hoarding, HoardingUntilRelease, free_again, held, window_of
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvconform.protocol import Reason
from kvref.group import Group, blocks_for
from kvref.pages import NO_PAGE, Pages, present
from kvref.request import Request


@fault(
    "S3",
    "PAGE-1",
    "windows_and_states_slide_through_prefill_and_decode[shape=gemma,block=1,chunk=short]",
    "vllm#51756",
)
class WindowAppliesToFullLayers(Hooked):
    """Full-attention layers lose the pages that have left another layer's window."""

    def advance(self, request: Request, history: int) -> None:
        super().advance(request, history)
        if self.windows:
            for group in self.groups:
                if not group.stale(history):
                    request.table.drop(group, self.windows[0].stale(history))


@fault(
    "S4",
    "PAGE-1",
    "windows_and_states_slide_through_prefill_and_decode[shape=gemma,block=1,chunk=short]",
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
    "windows_and_states_slide_through_prefill_and_decode[shape=sinks,block=1,chunk=short]",
    "mlxcel#759",
)
class SinksAreTrimmed(WindowMovesEarly):
    """The sink pages go with those that have left the window."""

    def dropped(self, group: Group, history: int) -> range:
        stale = group.stale(history)
        return range(stale.stop if stale else 0)


@fault(
    "S7",
    "PAGE-1",
    "windows_and_states_slide_through_prefill_and_decode[shape=short-window,block=4,chunk=short]",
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
class WindowIsNeverFreed(HoardingUntilRelease):
    """Pages that leave the window in decode are held until the request ends."""

    def advance(self, request: Request, history: int) -> None:
        if history > request.prompt_length:
            for group in self.windows:
                self.hoard(request, group, held(request, group, group.stale(history)))
        super().advance(request, history)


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
    "window-is-shed-after-the-room-check",
    "HYB-3",
    "prompt_longer_than_the_pool_slides_through[reuse=off]",
    "sglang#36458",
)
class WindowIsShedOnlyAfterTheRoomCheck(Hoarding):
    """With reuse off, a chunk's stale window pages are freed only once the next chunk is granted,
    so a prompt can wait for ever for pages that it holds itself."""

    def advance(self, request: Request, history: int) -> None:
        if not self.reuses and request.reserved == history < request.prompt_length:
            for group in self.windows:
                self.hoard(request, group, held(request, group, group.stale(history)))
        super().advance(request, history)

    def grant(self, request: Request, count: int) -> range | None:
        if span := super().grant(request, count):
            self.give_up_hoard(request.id, request.priority)
        return span

    def release(self, request: str, reason: Reason) -> None:
        self.give_up_hoard(request, self.live[request].priority)
        super().release(request, reason)


@fault(
    "window-is-freed-in-fixed-chunks",
    "PAGE-1",
    "windows_and_states_slide_through_prefill_and_decode[shape=gemma,reuse=off]",
    "sglang#8649",
)
class WindowIsFreedInFixedChunks(Hooked):
    """With reuse off, all window pages before the last multiple of the window size are freed, as
    for chunked attention, though the window still reaches back into them."""

    def advance(self, request: Request, history: int) -> None:
        super().advance(request, history)
        if self.windows and not self.reuses:
            for group in self.windows:
                edge = request.settled - request.settled % window_of(group)
                request.table.drop(group, range(group.permanent_blocks, edge // self.block))


@fault(
    "blocks-committed-stale-stay-held",
    "HYB-3",
    "windows_and_states_slide_through_prefill_and_decode[shape=gemma,block=4,chunk=whole]",
    "TensorRT-LLM#14478",
)
class BlocksCommittedStaleStayHeld(Hoarding):
    """A block that has left the window by the time it is committed stays held until the request
    ends, and suspending that request fails a check."""

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        first = request.committed // self.block
        super().commit(request, end, copy_tail=copy_tail)
        for group in self.windows:
            stale = group.stale(request.settled)
            if len(pages := held(request, group, range(max(first, stale.start), stale.stop))):
                self.hoard(request, group, pages)

    def suspend(self, request: str) -> None:
        if request in self.hoards:
            raise AssertionError("a committed block outside the window has a holder")
        super().suspend(request)

    def release(self, request: str, reason: Reason) -> None:
        live = self.live[request]
        super().release(request, reason)
        self.give_up_hoard(request, live.priority)


@fault(
    "only-the-batch-slides",
    "CONV-3",
    "only_the_last_turns_are_kept[shape=sinks,turns=1,edge=-1,partial=on]",
    "ollama#12543",
)
class SlidesOnlyTheBatch(HoardingUntilRelease):
    """Slides windows at the start of a step, but only for the requests in that step. One that sits
    out keeps all the pages that its last step left behind."""

    def advance(self, request: Request, history: int) -> None:
        settled = min(history, len(request.tokens) - request.drafts)
        for group in self.windows:
            self.hoard(request, group, held(request, group, group.stale(settled)))
        super().advance(request, history)

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        for request in wanted:
            self.give_up_hoard(request)
        return super().reserve(wanted)


@fault(
    "deferred-free-takes-the-replacement",
    "KV-1",
    "nested_prompts_end_in_one_step[shape=gemma,first=long,policy=per_request]",
    "sglang#36081",
)
class DeferredFreeTakesTheReplacement(Hooked):
    """A window's frees name blocks and wait for the step's end, when another request of the batch
    may have put its own pages there."""

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self._holes: list[tuple[Request, Group, Pages]] = []

    def computed(self, granted: Mapping[str, range]) -> None:
        self._holes.clear()
        super().computed(granted)
        for request, group, blocks in self._holes:
            row = self.indexed(request, request.committed)[group.index]
            free_again(group, present(row[blocks[blocks < len(row)]]))

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        super().commit(request, end, copy_tail=copy_tail)
        if request.reserved == request.prompt_length:
            for group in self.windows:
                row = self.indexed(request, end)[group.index]
                self._holes.append((request, group, np.flatnonzero(row == NO_PAGE)))
