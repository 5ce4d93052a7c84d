"""Managers that go wrong with a step that is reserved ahead, or taken back."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from kvconform.faults.bases import free_again, held
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvconform.protocol import Reason, Setup
from kvref.group import blocks_for
from kvref.request import Request, RequestId


@fault(
    "S2",
    "AHEAD-1",
    "next_step_is_reserved_before_this_one_has_run[shape=short-window,policy=all_reusable,connector=on]",
    "vllm#47728, vllm-ascend#13501",
)
class WindowFollowsTheSchedule(Hooked):
    """Window pages are freed by the position that is scheduled, and not by the one that has run."""

    def grant(self, request: Request, count: int) -> range | None:
        if not (request.external or request.drafts):
            for group in self.windows:
                request.table.drop(group, group.stale(request.reserved))
        return super().grant(request, count)


@fault(
    "L3",
    "PAGE-4",
    "request_ends_with_its_next_step_reserved[shape=llama,edge=0,reason=finished]",
    "sglang-jax#994",
)
class SlotAheadIsFreedTwice(Hooked):
    """A page that a step ahead has taken is freed with its request, and again with that step."""

    def release(self, request: str, reason: Reason) -> None:
        state, group = self.live[request], self.groups[0]
        blocks = range(*(blocks_for(n, self.block) for n in (state.history, state.reserved)))
        ahead = held(state, group, blocks)
        super().release(request, reason)
        if reason == "finished" and state.history >= state.prompt_length:
            free_again(group, ahead)


@fault(
    "block-of-a-reverted-step-is-never-sent",
    "KV-2",
    "reverted_steps_count_nothing[shape=three-kinds,edge=0]",
    "vllm-rbln#662",
)
class BlockOfWithdrawnStepNeverSent(Hooked):
    """If a decode step that opened a block is taken back, the block is not announced again. The
    table that attention uses has page 0 there."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._unsent: dict[str, set[int]] = {}

    def revert(self, granted: Mapping[str, range]) -> None:
        for name, span in granted.items():
            if span.start >= self.live[name].prompt_length:
                opened = range(*(blocks_for(end, self.block) for end in (span.start, span.stop)))
                self._unsent.setdefault(name, set()).update(opened)
        super().revert(granted)

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        slots = super().slots(request, group, start, stop)
        if blocks := self._unsent.get(request):
            unsent = np.isin(np.arange(start, stop) // self.block, list(blocks))
            return np.where(unsent, slots % self.groups[group].slots_per_page, slots)
        return slots

    def release(self, request: str, reason: Reason) -> None:
        self._unsent.pop(request, None)
        super().release(request, reason)


@fault(
    "decode-ahead-skips-the-commit",
    "HYB-2",
    "next_step_is_reserved_before_this_one_has_run[shape=two-windows,policy=all_reusable,connector=on]",
    "ATOM#939",
)
class SkipsCommitWhenDecodeIsAhead(Hooked):
    """Indexes a prompt's last step only if the request is still in prefill when that step is
    reported. With its first decode step reserved ahead, nothing more of it becomes reusable."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._passed_over: set[RequestId] = set()

    def look_up(self, request: Request) -> int:
        self._passed_over.discard(request.id)
        return super().look_up(request)

    def advance(self, request: Request, history: int) -> None:
        if request.history < history == request.prompt_length < request.reserved:
            self._passed_over.add(request.id)
        super().advance(request, history)

    def commit_end(self, request: Request, *, closing: bool) -> int:
        if request.id in self._passed_over:
            return 0
        return super().commit_end(request, closing=closing)
