"""Managers that mishandle a load or a save that is under way, or one that fails."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kvconform import protocol
from kvconform.faults.bases import free_again, held
from kvconform.faults.connector import Relay, Relaying
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import fault
from kvconform.faults.variants import SHARES_LOADS, SharesLoads
from kvconform.protocol import Finished, Reason, Setup
from kvref.pages import Pages, present
from kvref.request import Request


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
    "L5",
    "CONN-7",
    "save_keeps_the_pages_of_an_ended_request[shape=llama,edge=-1,reason=aborted]",
    "vllm#25067",
)
class AbortFreesASave(Hooked):
    """An abort frees the pages that a save still holds, and the save's end frees them again."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._freed: dict[str, Pages] = {}

    def release(self, request: str, reason: Reason) -> None:
        super().release(request, reason)
        if reason == "aborted" and self.is_saving(request):
            self._freed[request] = held(self.leaving[request], self.groups[0])
            self.leaving[request].table.truncate(0)

    def computed(self, granted: Mapping[str, range]) -> None:
        super().computed(granted)
        for name in self._freed.keys() - self.leaving.keys():
            free_again(self.groups[0], self._freed.pop(name))


@fault(
    "X1",
    "CONN-7",
    "save_keeps_the_pages_of_an_ended_request[shape=llama,edge=0,reason=preempted]",
    "vllm#29870",
)
class PreemptionFreesASave(Hooked):
    """A preemption frees the pages that a save is still reading."""

    def release(self, request: str, reason: Reason) -> None:
        super().release(request, reason)
        if reason == "preempted" and self.is_saving(request):
            self.leaving[request].table.truncate(0)


@fault(
    "save-holds-one-group",
    "CONN-7",
    "save_keeps_the_pages_of_an_ended_request[shape=gemma,edge=-1,reason=finished]",
)
class SaveHoldsOneGroup(Hooked):
    """A save keeps only the pages of the first group."""

    def release(self, request: str, reason: Reason) -> None:
        super().release(request, reason)
        for group in self.groups[1:] if self.is_saving(request) else ():
            table = self.leaving[request].table
            table.drop(group, range(table.pages.shape[1]))


@fault("saves-end-in-order", "CONN-7", "transfers_end_in_any_order[order=10,shape=llama]")
class SavesEndInOrder(Relaying):
    """The end of any save is taken for that of the oldest."""

    class relay(Relay):
        def __init__(self, connector: protocol.Connector) -> None:
            super().__init__(connector)
            self._saves: list[str] = []

        def request_finished(self, request: str, tables: protocol.Tables) -> bool:
            if keeps := self.connector.request_finished(request, tables):
                self._saves.append(request)
            return keeps

        def get_finished(self) -> Finished:
            finished = self.connector.get_finished()
            return replace(finished, saved=[self._saves.pop(0) for _ in finished.saved])


@fault(
    "failed-load-counts-as-done", "CONN-9", "asynchronous_load_fails[shape=llama,local=0,then=run]"
)
class FailedLoadCountsAsDone(Relaying):
    """A load that has failed is taken for one that has ended."""

    class relay(Relay):
        def get_finished(self) -> Finished:
            finished = self.connector.get_finished()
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
    "pinned-page-is-queued-twice",
    "PAGE-3",
    "save_of_a_prompt_that_was_computed_twice[saver=1,first=0]",
    "TensorRT-LLM#12667",
)
class PinnedPageIsQueuedTwice(Hooked):
    """A save pins the cached copy of each block. An idle one stays in the queue, and the end of
    the save queues it again."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._duplicates: set[str] = set()
        self._pinned: dict[str, Pages] = {}

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        if self.indexed(request, end).shape[1] > request.committed // self.block:
            self._duplicates.add(str(request.id))
        super().commit(request, end, copy_tail=copy_tail)

    def release(self, request: str, reason: Reason) -> None:
        ending, pool = self.live[request], self.groups[0].pool
        cached = present(self.indexed(ending, ending.committed)[0])
        idle = cached[pool.locks[cached] == 1]
        super().release(request, reason)
        if self.is_saving(request) and request in self._duplicates:
            self._pinned[request] = idle

    def computed(self, granted: Mapping[str, range]) -> None:
        super().computed(granted)
        for name in self._pinned.keys() - self.leaving.keys():
            free_again(self.groups[0], self._pinned.pop(name))


@fault(
    "save-names-freed-window-pages",
    "CONN-7",
    "save_of_a_request_that_has_left_its_window_behind[shape=gemma,policy=all_reusable]",
    "vllm#42959",
)
class SaveNamesFreedWindowPages(Relaying):
    """The connector's table keeps the window pages that the request has given back."""

    class relay(Relay):
        def __init__(self, connector: protocol.Connector) -> None:
            super().__init__(connector)
            self._pages: dict[tuple[str, int, int], int] = {}

        def build_connector_meta(self, updates: Sequence[protocol.TableUpdate]) -> None:
            for update in updates:
                for block, page in enumerate(update.pages, update.first_block):
                    self._pages.setdefault((update.request, update.group, block), page)
            self.connector.build_connector_meta(updates)

        def request_finished(self, request: str, tables: Sequence[Sequence[int]]) -> bool:
            stale = [
                [self._pages.get((request, g, b), p) if p < 0 else p for b, p in enumerate(row)]
                for g, row in enumerate(tables)
            ]
            return self.connector.request_finished(request, stale)
