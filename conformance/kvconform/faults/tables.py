"""Block tables that name the wrong slots, or none."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from kvconform.faults.bases import Misconfigured
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvconform.protocol import Reservation
from kvref.group import blocks_for
from kvref.request import Request


@fault("table-stops-in-decode", "PAGE-1", "prefill_then_decode[block=1,chunk=long,edge=0]")
class TableStopsInDecode(Hooked):
    """The table never grows past the prompt's blocks."""

    def is_stuck(self, request: Request) -> bool:
        return True

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        live = self.live[request]
        slots = super().slots(request, group, start, stop)
        end = blocks_for(live.prompt_length, self.block) * self.block
        return slots[: max(0, end - start)] if self.is_stuck(live) else slots


@fault("mixed-batch-does-not-grow", "PAGE-1", "prefill_and_decode_share_a_batch[block=4]")
class MixedBatchDoesNotGrow(TableStopsInDecode):
    """A request that decodes gets no new block in a step in which another prefills."""

    def is_stuck(self, request: Request) -> bool:
        return any(r.history < min(r.reserved, r.prompt_length) for r in self.live.values())


@fault("table-grows-only-once", "KV-2", "decode_from_a_single_token[block=4]")
class TableGrowsOnlyOnce(Hooked):
    """Every later block of a reply lies on the page of its first."""

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        first = blocks_for(self.live[request].prompt_length, self.block) * self.block
        positions = np.arange(start, stop)
        wrapped = np.where(positions < first, positions, first + positions % self.block)
        return super().slots(request, group, 0, stop)[wrapped]


@fault(
    "batch-shares-a-new-page",
    "KV-2",
    "neighbours_cross_boundaries_in_one_batch[block=4,chunk=long]",
)
class BatchSharesANewPage(Hooked):
    """Requests that decode over a block boundary in one step all get the same page."""

    def reserve(self, wanted: Mapping[str, int]) -> Reservation:
        reservation = super().reserve(wanted)
        cells = [
            self.live[name].table.pages[0, span.start // self.block :][:1]
            for name, span in reservation.granted.items()
            if span.start >= self.live[name].prompt_length and span.start % self.block == 0
        ]
        for cell in cells[1:]:
            self.groups[0].pool.unlock(cell)
            cell[:] = cells[0]
            self.groups[0].pool.lock(cell)
        return reservation


@fault("row-index-has-8-bits", "KV-2", "hundreds_of_requests_in_one_batch[block=16]")
class RowIndexHasEightBits(Hooked):
    """From the 257th live request on, a table begins with an earlier request's page."""

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        names, slots = list(self.live), super().slots(request, group, start, stop)
        if (row := names.index(request)) >= 256 and start < self.block:
            first = super().slots(str(names[row % 256]), group, start, min(stop, self.block))
            slots[: len(first)] = first
        return slots


@fault("positions-have-16-bits", "KV-2", "prompt_of_tens_of_thousands_of_tokens[block=16]")
class PositionsHaveSixteenBits(Hooked):
    """Positions wrap round at 65,536."""

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        return super().slots(request, group, 0, stop)[np.arange(start, stop) % 2**16]


@fault("block-size-is-fixed", "CALL-3", "prefill_then_decode[block=1,chunk=long,edge=0]")
class BlockSizeIsFixed(Misconfigured):
    """Blocks hold 32 tokens, whatever the setting."""

    overrides: ClassVar[dict[str, Any]] = {"tokens_per_block": 32}


@fault("table-size-is-rounded-down", "PAGE-1", "request_reaches_the_longest_length[max_seq_len=66]")
class TableSizeIsRoundedDown(Hooked):
    """A table has room for the whole blocks of `max_seq_len`, and not for a partial one."""

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        room = self.setup.llm_args["max_seq_len"] // self.block * self.block
        return super().slots(request, group, start, stop)[: max(0, room - start)]
