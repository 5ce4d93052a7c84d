"""Managers that mishandle the pages which a save holds after their request has ended."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kvconform import protocol
from kvconform.faults.bases import free_again, held
from kvconform.faults.connector import Relay, Relaying
from kvconform.faults.hooks import Hooked
from kvconform.faults.part_hooks import Linked
from kvconform.faults.registry import fault
from kvconform.protocol import Finished, Reason, Setup
from kvref.pages import Pages, present
from kvref.request import Request


@fault(
    "L5",
    "CONN-7",
    "save_keeps_the_pages_of_an_ended_request[shape=llama,edge=1,reason=aborted]",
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
        if self.is_saving(request):
            for group in self.groups[1:]:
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

        def get_finished(self, rank: int = 0) -> Finished:
            finished = self.connector.get_finished(rank)
            return replace(finished, saved=[self._saves.pop(0) for _ in finished.saved])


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


@fault(
    "idle-manager-stops-polling",
    "CONN-7",
    "save_of_a_request_that_has_left_its_window_behind[shape=gemma,policy=all_reusable]",
    "vllm#43433",
)
class IdleManagerStopsPolling(Linked):
    """With no live request, the connector is asked about its transfers only in the first step
    after a release. Pages that wait for a slower transfer stay held."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._has_news = False

    def release(self, request: str, reason: Reason) -> None:
        super().release(request, reason)
        self._has_news = True

    def poll(self) -> list[Request]:
        awake = self._has_news or bool(self.live)
        self._has_news = False
        return super().poll() if awake else []


@fault(
    "either-transfer-frees-the-request",
    "CALL-1",
    "request_ends_with_a_load_and_a_save[first=load]",
    "vllm#56089",
)
class EitherTransferFreesTheRequest(Hooked):
    """A request that is released with both a load and a save under way is freed when the first
    ends, and again when the second does."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._under_way: dict[str, int] = {}

    def release(self, request: str, reason: Reason) -> None:
        super().release(request, reason)
        if self.is_loading(request) and self.is_saving(request):
            self._under_way[request] = 2

    def computed(self, granted: Mapping[str, range]) -> None:
        super().computed(granted)
        for name, before in list(self._under_way.items()):
            if (now := self.is_loading(name) + self.is_saving(name)) < before:
                self._under_way[name] = now
                self.stop_waiting_for_transfers(name)
