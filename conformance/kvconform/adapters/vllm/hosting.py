"""vLLM's scheduler and workers around a real connector, which is the subject."""

import mmap
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.utils.math_utils import round_up
from vllm.v1.request import RequestStatus

from kvconform import protocol
from kvconform.adapters.connectors import ConnectorOptions
from kvconform.adapters.vllm import release
from kvconform.adapters.vllm.config import transfer_config
from kvconform.adapters.vllm.scheduler import SchedulerDriver
from kvconform.adapters.vllm.workers import Tensors, Worker

_AMPLE_PAGES = 4096
"""The size of a store for which the case sets no limit. No case saves this many pages."""


def takes_hybrids(options: ConnectorOptions) -> bool:
    transfer = transfer_config(options.connector, options.module, options.settings(Path()))
    return bool(KVConnectorFactory.supports_hma_config(transfer))


class Host(SchedulerDriver):
    def __init__(self, setup: protocol.Setup, options: ConnectorOptions, *, is_async: bool) -> None:
        self._setup, self._options = setup, options
        super().__init__(setup, is_async=is_async)
        self._is_looking_up = False
        if setup.store:
            connector = self.scheduler.connector
            self._aggregator = KVOutputAggregator.from_connector(connector, setup.ranks)
            self._look_up = connector.get_num_new_matched_tokens
            connector.get_num_new_matched_tokens = self._watch_lookup

    def attach_connector(self, setup: protocol.Setup) -> None:
        """Set up the layout, the tensors and the workers before the scheduler, as vLLM does."""
        config, options = self.config, self._options
        config.cache_config.kv_cache_layout = "LBNHC" if setup.other_layout else "LBHNC"
        self.cache_config, for_workers = release.plan_tensors(config, self.cache_config)
        self._ranks = [Tensors(config, for_workers, rank) for rank in range(setup.ranks)]
        self._workers: list[Worker] = []
        if not setup.store:
            super().attach_connector(setup)
            return
        page_bytes = setup.ranks * for_workers.kv_cache_tensors[0].size // for_workers.num_blocks
        groups = len(for_workers.kv_cache_groups)
        pages = setup.store_blocks * groups if setup.store_blocks else _AMPLE_PAGES
        extra = options.settings(setup.store, pages, pages * round_up(page_bytes, mmap.PAGESIZE))
        config.kv_transfer_config = transfer_config(options.connector, options.module, extra)
        config.scheduler_config.disable_hybrid_kv_cache_manager = not takes_hybrids(options)
        self._workers = [Worker(config, for_workers, *rank) for rank in enumerate(self._ranks)]

    def layout(self) -> protocol.Layout:
        return self._options.describe(super().layout())

    def listed_copies(self, step: Any) -> list[protocol.Copy]:
        """List no copies for the suite to make, as the workers make them in their tensors."""
        return []

    def reserve(self, wanted: Any) -> protocol.Reservation:
        self._is_looking_up = False
        return super().reserve(wanted)

    def start_step(self) -> Collection[int]:
        step = self.steps[0]
        if not self._workers:
            for tensors in self._ranks:
                tensors.prepare(step)
        return sorted({page for worker in self._workers for page in worker.start_step(step)})

    def connector_output(self, step: Any) -> Any:
        if not self._workers:
            return super().connector_output(step)
        outputs = [worker.end_step(step) for worker in self._workers]
        return self._aggregator.aggregate(outputs).kv_connector_output

    def is_transferring(self) -> bool:
        """Whether vLLM's engine would keep stepping even with no request that can run."""
        scheduler, connector = self.scheduler, self.scheduler.connector
        loading = {
            its_id
            for its_id, request in scheduler.requests.items()
            if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        }
        return bool(self._workers) and bool(
            self._is_looking_up
            or loading - scheduler.finished_recving_kv_req_ids
            or scheduler.has_finished_requests()
            or any(step.finished_req_ids for step in self.steps)
            or connector.has_pending_push_work()
        )

    def store_entries(self) -> Path | protocol.Entries:
        return self._options.place_of_entries(self._setup)

    def write(
        self, layer: int, plane: int, slots: NDArray[np.int64], bits: NDArray[np.uint64]
    ) -> None:
        for tensors in self._ranks:
            tensors.write(layer, plane, slots, bits.view(np.int16).reshape(len(slots), -1))

    def read(self, layer: int, plane: int, slots: NDArray[np.int64]) -> NDArray[np.uint64]:
        shares = [tensors.read(layer, plane, slots) for tensors in self._ranks]
        return np.ascontiguousarray(np.hstack(shares)).view(np.uint64)[:, 0]

    def close(self) -> None:
        for worker in self._workers:
            worker.shutdown()
        super().close()

    def _watch_lookup(self, request: Any, num_computed_tokens: int) -> Any:
        answer = self._look_up(request, num_computed_tokens)
        self._is_looking_up |= answer[0] is None
        return answer
