"""A vLLM connector that passes each of the scheduler's calls on to the suite's."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.v1.outputs import KVConnectorOutput

from kvconform import protocol
from kvconform.adapters import name_of
from kvconform.adapters.vllm import release

_NULL_BLOCK = 0


def _tables(block_ids: Any) -> list[list[int]]:
    return [[-1 if block == _NULL_BLOCK else block for block in row] for row in block_ids]


class Relay(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    def attach(self, suite: protocol.Connector, ranks: int) -> None:
        self._suite, self._ranks = suite, ranks
        self._aggregator = KVOutputAggregator(ranks)
        self._lengths: dict[str, list[int]] = {}
        """How many blocks of each table vLLM has sent. It sends later ones without a position."""
        self._is_async: dict[str, bool] = {}
        self._ids: dict[str, str] = {}
        suite.register_kv_caches(self._vllm_config.cache_config.block_size)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        lora = request.lora_request
        scope = protocol.Scope(lora and lora.lora_int_id - 1, request.cache_salt)
        spans = ((item.mm_position, bytes.fromhex(item.identifier)) for item in request.mm_features)
        media = [protocol.Media(at.offset, at.offset + at.length, digest) for at, digest in spans]
        name = name_of(request.request_id)
        self._ids[name] = request.request_id
        told = protocol.Request(name, list(request.all_token_ids), scope, media)
        answer = self._suite.get_num_new_matched_tokens(told, num_computed_tokens)
        self._is_async[name] = answer[1]
        return answer

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._suite.update_state_after_alloc(
            name_of(request.request_id), _tables(blocks.get_block_ids())
        )

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        updates = []
        for its_id, block_ids, replaces in release.tables_in(scheduler_output):
            updates += self._updates(its_id, block_ids, replaces=replaces)
        self._suite.build_connector_meta(updates)
        return KVConnectorMetadata()

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._lengths.pop(request.request_id, None)
        name = name_of(request.request_id)
        self._ids[name] = request.request_id
        return self._suite.request_finished(name, _tables(block_ids)), None

    def worker_output(self) -> Any:
        """What the workers would report after a step, as vLLM's executor sums it up."""
        reports = (self._translate(self._suite.get_finished(r)) for r in range(self._ranks))
        outputs = [release.runner_output([], [], report) for report in reports]
        return self._aggregator.aggregate(outputs).kv_connector_output

    def _translate(self, finished: protocol.Finished) -> Any:
        failed_async = {self._ids[name] for name in finished.failed if self._is_async[name]}
        saved = {self._ids[name] for name in finished.saved}
        loaded = {self._ids[name] for name in finished.loaded}
        output = KVConnectorOutput(saved, failed_async | loaded)
        if len(self._kv_cache_config.kv_cache_groups) == 1:
            output.invalid_block_ids = {page for row in finished.failed.values() for page in row}
        else:
            output.failed_recving = failed_async
        return output

    def _updates(
        self, its_id: str, block_ids: Any, *, replaces: bool
    ) -> list[protocol.TableUpdate]:
        starts = [0] * len(block_ids) if replaces else self._lengths[its_id]
        rows = list(zip(starts, _tables(block_ids), strict=True))
        self._lengths[its_id] = [start + len(row) for start, row in rows]
        name = name_of(its_id)
        return [protocol.TableUpdate(name, group, *row) for group, row in enumerate(rows)]

    def _on_worker(self, *arguments: object, **keywords: object) -> None:
        raise NotImplementedError("the suite plays the worker, so vLLM's is never started")

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _on_worker
