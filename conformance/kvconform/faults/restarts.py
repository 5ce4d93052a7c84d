"""Stores that work until a process restarts, a load fails, or a request does not go to plan."""

import secrets
from collections.abc import Collection
from itertools import groupby
from typing import Any

from kvconform.faults.hooks import Storing, divert
from kvconform.faults.registry import WITH_TENSORS, Variant, fault
from kvconform.protocol import Reason, Setup
from kvref.connectors import RequestData, SchedulerOutput
from kvref.connectors.folder import Transfer, Transfers
from kvref.group import Group
from kvref.request import Request, RequestId

_ADDRESS = secrets.randbits(48)
"""Stands for `hash(None)`, which before Python 3.12 is an address that differs by process."""


@fault(
    "store-keys-differ-by-process",
    "STORE-1",
    "store_outlives_the_process_that_wrote_it",
    "LMCache#1842",
    WITH_TENSORS,
)
class StoreKeysDifferByProcess(Storing):
    """Store keys take in an address, so another process misses even with the same hash seed."""

    def block_names(self, request: Request, length: int) -> list[int]:
        return [name ^ _ADDRESS for name in super().block_names(request, length)]


class StagesTransfers(Storing):
    """Pages go to and from its store through host buffers, of which it has one for each page."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._buffers = sum(group.pool.size for group in self.groups)
        self._failed: set[RequestId] = set()
        if self.link and setup.store:
            self._worker = self.link.worker
            divert(self._worker.start_load_kv, self._load_all)
            divert(self._worker.get_failed_loads, self._take_failures)
            self._save = divert(self._worker.wait_for_save, self._save_if_there_is_a_buffer)

    def buffers_to_give_back(self, fetched: list[bytearray | None]) -> int:
        return sum(content is not None for content in fetched)

    def _load_all(self, stream: Any) -> None:
        for request, listed in groupby(self._worker.metadata.loads, lambda load: load.request_id):
            loads = list(listed)
            fetched = [self._fetch(load) for load in loads]
            for load, content in zip(loads, fetched, strict=True):
                if content is None:
                    self._failed.add(request)
                    break
                self.backend.storage.write_page(load.group, load.physical, content)
            self._buffers += self.buffers_to_give_back(fetched)

    def _fetch(self, load: Transfer) -> bytearray | None:
        content = self.read_entry(load.name, load.group) if self._buffers else None
        if content is not None:
            self._buffers -= 1
        return content

    def _take_failures(self) -> Collection[RequestId]:
        failed, self._failed = self._failed, set()
        return failed

    def _save_if_there_is_a_buffer(self, stream: Any) -> None:
        if self._buffers:
            self._save(stream)


@fault(
    "failed-load-leaks-its-buffers",
    "STORE-1",
    "store_goes_on_after_many_failed_loads[damage=remove-entries]",
    "LMCache#2172",
    Variant("stages-transfers", StagesTransfers, memory="tensors"),
)
class FailedLoadLeaksItsBuffers(StagesTransfers):
    """The buffers of the entries that were fetched after one that failed are never given back."""

    def buffers_to_give_back(self, fetched: list[bytearray | None]) -> int:
        return fetched.index(None) if None in fetched else len(fetched)


@fault(
    "save-cursor-outlives-a-preemption",
    "STORE-1",
    "resumed_request_is_saved_to_its_end[evicted=on,chunk=block]",
    "vllm#57816",
    WITH_TENSORS,
)
class SaveCursorOutlivesAPreemption(Storing):
    """A resumed request's table is appended to its old one, so its last blocks are never saved."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._old_blocks: dict[RequestId, int] = {}

    def release(self, request: str, reason: Reason) -> None:
        self._old_blocks[request] = self.live[request].table.extent if reason == "preempted" else 0
        super().release(request, reason)

    def to_save(self, data: RequestData, group: Group) -> list[int]:
        due = super().to_save(data, group)
        if not (old_blocks := self._old_blocks.get(data.request_id)):
            return due
        end = len(self.live[data.request_id].tokens) // self.block - old_blocks
        return [block for block in due if block < end]


@fault(
    "full-store-drops-the-batchs-tables",
    "CALL-1",
    "batch_has_more_to_save_than_the_store_takes[large=0,chunk=whole]",
    "vllm#26329",
    WITH_TENSORS,
)
class FullStoreDropsTheBatchsTables(Storing):
    """Once a request's saves do not fit, the connector skips the tables of those behind it."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._known_blocks: dict[RequestId, int] = {}
        if setup.store_blocks:
            self._plan = divert(self.folder_scheduler.build_connector_meta, self._plan_until_full)

    def _plan_until_full(self, scheduler_output: SchedulerOutput) -> Transfers:
        for data in scheduler_output.new_requests:
            self._known_blocks[data.request_id] = 0
        for data in scheduler_output.new_requests + scheduler_output.cached_requests:
            first = data.first_new_block[0]
            if first > self._known_blocks[data.request_id]:
                raise IndexError("a table has a gap")
            self._known_blocks[data.request_id] = first + len(data.new_block_ids[0])
            if len(self.to_save(data, self.groups[0])) > (self.setup.store_blocks or 0):
                break
        return self._plan(scheduler_output)
