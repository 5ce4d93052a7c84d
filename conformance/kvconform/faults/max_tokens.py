"""Managers that reserve by `max_tokens`, and get the count or the return of those pages wrong."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kvconform import protocol
from kvconform.faults.registry import fault
from kvconform.faults.traits import ReservesMaxTokens
from kvconform.faults.variants import RESERVES_MAX_TOKENS
from kvref.group import blocks_for


@fault(
    "reply-is-reserved-in-whole-blocks",
    "PAGE-1",
    "request_generates_all_of_its_max_tokens[block=4,edge=1,preempted=on]",
    base=RESERVES_MAX_TOKENS,
)
class ReplyIsReservedInWholeBlocks(ReservesMaxTokens):
    """A table never grows, and has the prompt's blocks and the whole blocks of `max_tokens`."""

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self._table_ends: dict[str, int] = {}

    def admit(self, request: protocol.Request) -> int | protocol.Admission:
        self._table_ends.pop(request.id, None)
        if request.max_tokens is not None:
            blocks = blocks_for(len(request.tokens), self.block) + request.max_tokens // self.block
            self._table_ends[request.id] = blocks * self.block
        return super().admit(request)

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        end = self._table_ends.get(request, stop)
        return super().slots(request, group, start, stop)[: max(0, end - start)]


@fault(
    "unwritten-pages-are-lost",
    "PAGE-4",
    "request_stops_before_its_max_tokens[reason=finished,steps=1]",
    base=RESERVES_MAX_TOKENS,
)
class UnwrittenPagesAreLost(ReservesMaxTokens):
    """A request that finishes early gives back only the pages that it has written."""

    def release(self, request: str, reason: protocol.Reason) -> None:
        if reason == "finished":
            self.set_aside.pop(request, None)
        super().release(request, reason)


@fault(
    "max-tokens-needs-one-token-more",
    "PAGE-2",
    "max_tokens_fill_the_pool_exactly[block=4]",
    base=RESERVES_MAX_TOKENS,
)
class MaxTokensNeedsOneTokenMore(ReservesMaxTokens):
    """It reserves for a token past `max_tokens`, so a request that fits exactly waits for ever."""

    def blocks_to_reserve(self, request: protocol.Request) -> int:
        if request.max_tokens is not None:
            request = replace(request, max_tokens=request.max_tokens + 1)
        return super().blocks_to_reserve(request)
