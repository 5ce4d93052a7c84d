"""Wraps both halves of a connector for TensorRT-LLM in kvref's connector interface."""

import importlib
import logging
from collections.abc import Collection, Iterator, Sequence
from hashlib import sha256
from itertools import count
from types import SimpleNamespace
from typing import Any

from kvconform.adapters.stand_ins import stand_in_if_missing
from kvref import connectors
from kvref.connectors import KvCacheLayout, RequestData, RequestInfo, SchedulerOutput, Tables


class _Base:
    """What a connector inherits from either of TensorRT-LLM's base classes."""

    def __init__(self, llm_args: object) -> None:
        self._llm_args, self._metadata = llm_args, None

    def bind_connector_meta(self, metadata: Any) -> None:
        self._metadata = metadata

    def get_connector_meta(self) -> object:
        return self._metadata

    def register_forward_pass_callable(self) -> None:
        """By default, nothing is called after the forward pass."""

    def wait_for_initialization(self) -> None:
        """By default, a connector is ready at once."""


def _valid_page_slots(pages: Sequence[int]) -> Iterator[tuple[int, int]]:
    return ((block, page) for block, page in enumerate(pages) if page >= 0)


def load_classes(module: str | None, names: str) -> tuple[Any, Any]:
    """Import the scheduler's class and the worker's, which `names` gives with a comma between."""
    if not module or names.count(",") != 1:
        raise ValueError("kvref takes connector=SCHEDULER_CLASS,WORKER_CLASS and module=MODULE")
    stand_in_if_missing(
        "tensorrt_llm",
        KvCacheConnectorScheduler=_Base,
        KvCacheConnectorWorker=_Base,
        valid_page_slots=_valid_page_slots,
        mpi_rank=lambda: 0,
        logger=logging.getLogger("tensorrt_llm"),
    )
    scheduler, worker = (getattr(importlib.import_module(module), n) for n in names.split(","))
    return scheduler, worker


class Scheduler(connectors.KvCacheConnectorScheduler):
    def __init__(self, theirs: Any, tokens_of: Any) -> None:
        """`tokens_of` gives a live request's tokens."""
        self._theirs, self._tokens_of = theirs, tokens_of
        self.numbers: dict[Any, int] = {}
        """The id that the connector sees, by kvref's. TensorRT-LLM's ids are unique integers."""
        self._serial = count(1)
        self._requests: dict[Any, Any] = {}
        self._tokens_told: dict[Any, int] = {}

    def register_kv_cache_layout(self, layout: KvCacheLayout) -> None:
        self._theirs.wait_for_initialization()

    def get_num_new_matched_tokens(
        self, request: RequestInfo, num_computed_tokens: int
    ) -> tuple[int, bool]:
        self.numbers[request.request_id] = next(self._serial)
        self._tokens_told[request.request_id] = 0
        told = self._requests[request.request_id] = self._translate(request)
        found, is_async = self._theirs.get_num_new_matched_tokens(told, num_computed_tokens)
        # TensorRT-LLM shortens an offer of the whole prompt, as the last token must be computed.
        taken = min(found, len(request.tokens) - 1 - num_computed_tokens)
        return taken, is_async and taken > 0

    def update_state_after_alloc(self, request: RequestInfo, block_ids: Tables) -> None:
        self._tell_of_pages("update_state_after_alloc", request, block_ids)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Any:
        output = SimpleNamespace(
            new_requests=list(map(self._data, scheduler_output.new_requests)),
            cached_requests=list(map(self._data, scheduler_output.cached_requests)),
            attention_dp_rank=None,
            prefix_loads=[],  # Only `reserve_prefix`, which is not called, leads to these.
        )
        return self._theirs.build_connector_meta(output)

    def request_finished(self, request: RequestInfo, cache_block_ids: Tables) -> bool:
        return bool(self._tell_of_pages("request_finished", request, cache_block_ids))

    def _tell_of_pages(self, hook: str, request: RequestInfo, tables: Tables) -> Any:
        """Call the hook's `_by_layer_group` form if the connector has it, else its flat form."""
        by_group = getattr(self._theirs, f"{hook}_by_layer_group", None)
        if by_group:
            return by_group(self._translate(request), tables)
        return getattr(self._theirs, hook)(self._translate(request), tables[0])

    def _translate(self, request: RequestInfo) -> Any:
        number, media = self.numbers[request.request_id], request.media
        digests = [list(memoryview(sha256(item.digest).digest()).cast("i")) for item in media]
        return SimpleNamespace(
            request_id=number,
            py_request_id=number,
            get_tokens=lambda beam: list(request.tokens),
            cache_salt=request.scope.salt,
            lora_task_id=request.scope.lora_id,
            multimodal_hashes=digests or None,
            multimodal_positions=[item.start for item in media] or None,
            multimodal_lengths=[item.stop - item.start for item in media] or None,
        )

    def _data(self, data: RequestData) -> Any:
        name, tokens = data.request_id, self._tokens_of(data.request_id)
        told, self._tokens_told[name] = self._tokens_told[name], len(tokens)
        return SimpleNamespace(
            request_id=self.numbers[name],
            new_tokens=tokens[told:],
            new_block_ids=data.new_block_ids[0],
            new_block_ids_by_layer_group=data.new_block_ids,
            computed_position=data.computed_position,
            num_scheduled_tokens=len(data.scheduled),
            block_hashes=[],  # As under TensorRT-LLM's manager V2.
            priorities=None,
            cache_salt=self._requests[name].cache_salt,
        )


class Worker(connectors.KvCacheConnectorWorker):
    _NO_STREAM = SimpleNamespace(synchronize=lambda: None)

    def __init__(self, theirs: Any, numbers: dict[Any, int]) -> None:
        self._theirs, self._numbers = theirs, numbers

    def register_kv_cache_layout(self, layout: KvCacheLayout) -> None:
        from kvconform.adapters.kvref.trtllm_layout import Layout

        if hasattr(self._theirs, "register_kv_cache_layout"):
            self._theirs.register_kv_cache_layout(Layout(layout))
        else:
            self._theirs.register_kv_caches(Layout(layout).as_single_pool_tensor())
        self._after_forward = self._theirs.register_forward_pass_callable()

    def bind_connector_meta(self, metadata: Any) -> None:
        self._theirs.bind_connector_meta(metadata)

    def start_load_kv(self, stream: Any) -> None:
        self._theirs.start_load_kv(stream or self._NO_STREAM)

    def wait_for_layer_load(self, layer_idx: int, stream: Any) -> None:
        self._theirs.wait_for_layer_load(layer_idx, stream or self._NO_STREAM)

    def save_kv_layer(self, layer_idx: int, stream: Any) -> None:
        self._theirs.save_kv_layer(layer_idx, stream or self._NO_STREAM)

    def wait_for_save(self, stream: Any) -> None:
        if self._after_forward:
            self._after_forward()
        self._theirs.wait_for_save(stream or self._NO_STREAM)

    def get_finished(
        self, finished_gen_req_ids: list[Any], started_loading_req_ids: list[Any]
    ) -> tuple[Collection[Any], Collection[Any]]:
        saving = [self._numbers[name] for name in finished_gen_req_ids]
        loading = [self._numbers[name] for name in started_loading_req_ids]
        saved, loaded = self._theirs.get_finished(saving, loading)
        names = {number: name for name, number in self._numbers.items()}
        return [names[number] for number in saved], [names[number] for number in loaded]
