"""A valid manager whose folder connector is tested too, and takes a few steps over each load."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from kvconform.faults.hooks import Storing, divert
from kvconform.faults.registry import Variant
from kvconform.protocol import Reason, Setup
from kvref.connectors import RequestInfo, Tables

_STEPS = 3


class LoadsSlowly(Storing):
    """Loads from its folder asynchronously. A load lands `_STEPS` steps after it has pages."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._offered: dict[Any, range] = {}
        self._loads: list[tuple[int, RequestInfo, range, Tables]] = []
        """The loads under way, each with the step in which it lands."""
        self._step = 0
        self._loaded: list[Any] = []
        self._failed: list[Any] = []
        if self.link and setup.store:
            divert(self.folder_scheduler.update_state_after_alloc, self._begin)
            divert(self.link.worker.get_finished, self._land)
            divert(self.link.worker.get_failed_loads, self._take_failures)

    def offer(self, request: RequestInfo, num_computed_tokens: int) -> tuple[int, bool]:
        count, _ = super().offer(request, num_computed_tokens)
        self._offered[request.request_id] = range(num_computed_tokens, num_computed_tokens + count)
        return count, count > 0

    def report(self, request: Any, *, failed: bool) -> None:
        (self._failed if failed else self._loaded).append(request)

    def release(self, request: str, reason: Reason) -> None:
        if self.link and self.setup.store:
            self.link.loading.pop(request, None)
            self.cancel_load(request)
        super().release(request, reason)

    def update_weights(self, model: str, lora_id: int | None) -> bool:
        self._offered.clear()
        return super().update_weights(model, lora_id)

    def cancel_load(self, request: str) -> None:
        self._loads = [load for load in self._loads if load[1].request_id != request]

    def start_step(self) -> Collection[int]:
        return ()

    def is_transferring(self) -> bool:
        return bool(self.setup.store and self.backend.transferring)

    def store_entries(self) -> Path:
        return Path(str(self.setup.store))

    def _begin(self, request: RequestInfo, block_ids: Tables) -> None:
        if span := self._offered.pop(request.request_id, None):
            self._loads.append((self._step + _STEPS, request, span, block_ids))

    def _land(
        self, finished_gen_req_ids: list[Any], started_loading_req_ids: list[Any]
    ) -> tuple[Collection[Any], Collection[Any]]:
        self._step += 1
        while self._loads and self._loads[0][0] <= self._step:
            _, request, span, tables = self._loads.pop(0)
            self.report(request.request_id, failed=not self.load(request, span, tables))
        loaded, self._loaded = self._loaded, []
        return (), loaded

    def _take_failures(self) -> Collection[Any]:
        failed, self._failed = self._failed, []
        return failed


LOADS_SLOWLY = Variant("loads-slowly", LoadsSlowly, memory="tensors", connector="its folder")
