"""Both halves of a kvref connector, which pass each call on to the suite's."""

from collections.abc import Collection
from typing import Any

from kvconform import protocol
from kvconform.adapters.kvref import values
from kvref.connectors import (
    KvCacheConnectorScheduler,
    KvCacheConnectorWorker,
    KvCacheLayout,
    RequestInfo,
    SchedulerOutput,
    Tables,
)
from kvref.connectors.link import Ends


class Scheduler(KvCacheConnectorScheduler):
    def __init__(self, suite: protocol.Connector) -> None:
        self._suite = suite

    def register_kv_cache_layout(self, layout: KvCacheLayout) -> None:
        self._suite.register_kv_caches(layout.groups[0].tokens_per_block)

    def get_num_new_matched_tokens(
        self, request: RequestInfo, num_computed_tokens: int
    ) -> tuple[int, bool]:
        identity = values.from_identity(request.scope, request.media)
        told = protocol.Request(str(request.request_id), request.tokens, *identity)
        return self._suite.get_num_new_matched_tokens(told, num_computed_tokens)

    def update_state_after_alloc(self, request: RequestInfo, block_ids: Tables) -> None:
        self._suite.update_state_after_alloc(str(request.request_id), block_ids)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> None:
        self._suite.build_connector_meta(
            [
                protocol.TableUpdate(str(data.request_id), group, data.first_new_block[group], row)
                for data in scheduler_output.new_requests + scheduler_output.cached_requests
                for group, row in enumerate(data.new_block_ids)
            ]
        )

    def request_finished(self, request: RequestInfo, cache_block_ids: Tables) -> bool:
        return self._suite.request_finished(str(request.request_id), cache_block_ids)


class Worker(KvCacheConnectorWorker):
    """The worker of rank 0. It also collects what the suite reports for the other ranks."""

    def __init__(self, suite: protocol.Connector, ranks: int) -> None:
        self._suite, self._ranks = suite, ranks
        self._failed: Collection[str] = ()
        self._of_others: list[Ends] = []

    def start_load_kv(self, stream: Any) -> None:
        """The suite moves the data itself."""

    def wait_for_save(self, stream: Any) -> None:
        """The suite moves the data itself."""

    def get_finished(
        self, finished_gen_req_ids: list[Any], started_loading_req_ids: list[Any]
    ) -> tuple[Collection[str], Collection[str]]:
        own = self._suite.get_finished()
        others = map(self._suite.get_finished, range(1, self._ranks))
        self._of_others = [Ends([*its.saved], [*its.loaded], [*its.failed]) for its in others]
        self._failed = own.failed
        return own.saved, own.loaded

    def cancel(self, request_id: Any) -> None:
        self._suite.cancel(request_id)

    def get_failed_loads(self) -> Collection[str]:
        failed, self._failed = self._failed, ()
        return failed

    def allgather(self, own: Ends) -> list[Ends]:
        others, self._of_others = self._of_others, []
        return [own, *(others or [Ends([], [], [])] * (self._ranks - 1))]
