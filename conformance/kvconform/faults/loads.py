"""Managers that mishandle a connector's load: its pages, its end or its failure."""

from kvconform import protocol
from kvconform.faults.connector import Relay, Relaying
from kvconform.faults.hooks import Hooked
from kvconform.faults.queueing import SharesLoads
from kvconform.faults.registry import fault
from kvconform.faults.variants import SHARES_LOADS
from kvconform.protocol import Finished, Reason, Setup
from kvref.cache import Growth
from kvref.group import blocks_for
from kvref.request import Request, RequestId


@fault(
    "load-is-not-awaited",
    "CONN-6",
    "request_waits_for_its_load[policy=per_request,local=0,evicting=on]",
)
class LoadIsNotAwaited(Hooked):
    """A request runs as soon as its asynchronous load has pages."""

    def grant(self, request: Request, count: int) -> range | None:
        if self.link:
            self.link.loading.pop(request.id, None)
        return super().grant(request, count)


@fault(
    "loading-pages-are-indexed", "CONN-6", "pages_that_are_still_loading_are_no_hit[shape=llama]"
)
class LoadingPagesAreIndexed(Hooked):
    """The pages of an asynchronous load become reusable when it starts."""

    def grant(self, request: Request, count: int) -> range | None:
        span = super().grant(request, count)
        if self.is_loading(request.id) and request.reserved > request.committed:
            self.commit(request, request.reserved, copy_tail=False)
        return span


@fault(
    "abort-frees-a-load",
    "CONN-8",
    "request_ends_during_its_load[shape=llama,reason=aborted,point=started]",
)
class AbortFreesALoad(Hooked):
    """A request that ends during its load gives its pages back at once."""

    def release(self, request: str, reason: Reason) -> None:
        super().release(request, reason)
        if self.is_loading(request):
            self.leaving[request].table.truncate(0)


@fault(
    "L4",
    "CONN-8",
    "request_ends_during_its_load[shape=llama,reason=aborted,point=started]",
    "vllm-ascend#16662",
)
class AbortForgetsTheLoad(Hooked):
    """An abort removes the record of a load, so its completion frees nothing."""

    def release(self, request: str, reason: Reason) -> None:
        super().release(request, reason)
        if reason == "aborted" and self.is_loading(request):
            del self.leaving[request]


@fault(
    "failed-load-counts-as-done", "CONN-9", "asynchronous_load_fails[shape=llama,local=0,then=run]"
)
class FailedLoadCountsAsDone(Relaying):
    """A load that has failed is taken for one that has ended."""

    class relay(Relay):
        def get_finished(self, rank: int = 0) -> Finished:
            finished = self.connector.get_finished(rank)
            return Finished(finished.saved, [*finished.loaded, *finished.failed])


@fault(
    "X3",
    "CONN-9",
    "synchronous_load_fails[shape=llama,sharer=on,then=run]",
    "vllm#49250",
    SHARES_LOADS,
)
class SharerOfAFailedLoadRunsOn(SharesLoads):
    """After a failed load only its owner begins again. A request that shared it runs on."""

    def roll_back(self, sharer: Request) -> bool:
        return False


@fault("X4", "CALL-1", "asynchronous_load_fails[shape=gemma,local=0,then=run]", "vllm#45497")
class RecoveryAssumesOneGroup(Hooked):
    """The recovery from a failed load unpacks the request's tables as if there were one."""

    def look_up(self, request: Request) -> int:
        if request.id in self.live:
            (_only_table,) = request.table.pages
        return super().look_up(request)


@fault(
    "loaded-blocks-are-never-indexed",
    "REUSE-3",
    "external_tokens_follow_the_local_hit[block=4,edge=-1,chunk=long,partial=off]",
    "ATOM#1725",
)
class NeverIndexesLoadedBlocks(Hooked):
    """Blocks that a connector has loaded serve their own request but never enter the local index,
    so neither they nor those after them can be hit."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._loaders: set[RequestId] = set()

    def look_up(self, request: Request) -> int:
        self._loaders.discard(request.id)
        return super().look_up(request)

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        if loading:
            self._loaders.add(request.id)
        return super().allocate(request, length, loading=loading)

    def commit_end(self, request: Request, *, closing: bool) -> int:
        return 0 if request.id in self._loaders else super().commit_end(request, closing=closing)


@fault(
    "aborted-load-is-freed-at-once",
    "CONN-8",
    "request_ends_during_its_load[shape=llama,reason=aborted,point=started]",
    "vllm#32255",
)
class AbortedLoadFreedAtOnce(Hooked):
    """A request that is released during an asynchronous load gives up its pages at once."""

    def release(self, request: str, reason: Reason) -> None:
        super().release(request, reason)
        if self.is_loading(request) and not self.is_saving(request):
            self.stop_waiting_for_transfers(request)


@fault(
    "later-full-groups-are-not-trimmed",
    "PAGE-4",
    "load_ends_inside_what_one_group_has_cached[shape=deepseek-v4,policy=per_request,offered=1]",
    "vllm-ascend#14810",
)
class LaterFullGroupsNotTrimmed(Hooked):
    """Only the first full-attention group is cut back to the common hit. A load that ends before
    another's own match asks it for a negative count of pages, which inflates its pool's count."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._matched: dict[RequestId, int] = {}

    def look_up(self, request: Request) -> int:
        self._matched[request.id] = self.indexed(request, len(request.tokens) - 1).shape[1]
        return super().look_up(request)

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        growth = super().allocate(request, length, loading=loading)
        surplus = self._matched[request.id] - blocks_for(length, self.block)
        if growth and loading and surplus > 0:
            for group in [group for group in self.groups if not group.frees_blocks][1:]:
                group.pool.device.idle.length += surplus
        return growth


@fault(
    "load-without-room-raises",
    "CALL-1",
    "load_waits_for_room[shape=mamba-hybrid,offered=2]",
    "FastDeploy#7628",
)
class RaisesWhenLoadHasNoRoom(Hooked):
    """Raises if the device is short of pages for the tokens that a connector offers, where the
    request could wait or do without them."""

    def allocate(self, request: Request, length: int, *, loading: bool = False) -> Growth | None:
        growth = super().allocate(request, length, loading=loading)
        if growth is None and loading:
            raise RuntimeError("too few device pages for the blocks to load")
        return growth


@fault(
    "loaded-turn-is-not-tracked",
    "CONV-4",
    "turns_that_are_loaded_from_outside[shape=gemma,connector=on]",
)
class LoadedTurnIsNotTracked(Hooked):
    """A request for which a connector has tokens is no turn, so nothing is seen to overlap it."""

    def admit(self, request: protocol.Request) -> int | protocol.Admission:
        answer = super().admit(request)
        if (admitted := self.live.get(request.id)) and admitted.external:
            self.conversations.end_turn(admitted, None)
        return answer
