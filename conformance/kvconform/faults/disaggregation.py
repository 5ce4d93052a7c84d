"""Managers that go wrong as a prefill server or as a decode server."""

from kvconform import protocol
from kvconform.faults.connector import Relay, Relaying
from kvconform.faults.hooks import Hooked
from kvconform.faults.part_hooks import Linked
from kvconform.faults.registry import fault
from kvref.cache import Growth
from kvref.request import Request

_MOVES = "prompt_moves_to_the_decode_server[shape=llama,edge=-1,times=1,policy=all_reusable]"


@fault("load-has-only-whole-blocks", "DISAGG-1", _MOVES)
class LoadHasOnlyWholeBlocks(Hooked):
    """A load gets pages for its whole blocks, and none for the tokens after them."""

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        whole = max(request.history, length - length % self.block)
        return super().allocate(request, whole if loading else length, loading=loading)


@fault("load-goes-on-in-a-shared-block", "DISAGG-1", _MOVES)
class LoadGoesOnInASharedBlock(Hooked):
    """A partly matched block is copied before a step writes to it, and not before a load does."""

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        if loading:
            request.borrowed = None
        return super().allocate(request, length, loading=loading)


@fault(
    "failure-after-an-abort-is-dropped",
    "DISAGG-2",
    "hand_over_is_cut_short[shape=llama,trouble=both-give-up]",
)
class FailureAfterAnAbortIsDropped(Relaying):
    """The failure of a load whose request has ended is ignored, so its pages never come back."""

    class relay(Relay):
        ended: frozenset[str] = frozenset()

        def request_finished(self, request: str, tables: protocol.Tables) -> bool:
            self.ended |= {request}
            return self.connector.request_finished(request, tables)

        def get_finished(self, rank: int = 0) -> protocol.Finished:
            finished = self.connector.get_finished(rank)
            failed = {name: row for name, row in finished.failed.items() if name not in self.ended}
            return protocol.Finished(finished.saved, finished.loaded, failed)


@fault(
    "X7", "DISAGG-3", "loads_leave_room_for_each_other[shape=llama,loaded=3,rest=1]", "vllm#44560"
)
class LoadsStarveEachOther(Linked):
    """A load begins whenever its own pages are to be had, though they are those that an earlier
    one needs for the rest of its prompt."""

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self.let_loads_begin_freely()


@fault(
    "later-load-blocks-the-queue",
    "DISAGG-3",
    "later_load_leaves_room_for_an_earlier_prompt[shape=llama]",
)
class LaterLoadBlocksTheQueue(LoadsStarveEachOther):
    """A later load takes pages that an earlier prompt needs, and prompts are computed in the order
    of their arrival. The later one could finish and make room, but never has its turn."""

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        prefilling = [other for other in self.live.values() if other.reserved < other.prompt_length]
        if request in prefilling[1:] and not loading:
            return None
        return super().allocate(request, length, loading=loading)
