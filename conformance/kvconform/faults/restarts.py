"""Stores that work until their process is restarted, or until loads have failed."""

import secrets
from collections.abc import Collection
from itertools import groupby
from typing import Any

from kvconform.faults.hooks import Storing, divert
from kvconform.faults.registry import WITH_TENSORS, Variant, fault
from kvconform.protocol import Setup
from kvref.connectors.folder import Transfer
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
        self._buffers -= content is not None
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
