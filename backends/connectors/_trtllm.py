"""LMCache's connector for TensorRT-LLM, with a mock in place of LMCache's server."""

from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import lmcache  # type: ignore[import-not-found]

from kvconform.adapters.kvref.trtllm import load_classes

BLOCK = 4
_MODULE = "lmcache.integration.tensorrt_llm.tensorrt_mp_adapter"
_CLASSES = load_classes(_MODULE, "LMCacheMPKvConnectorScheduler,LMCacheMPKvConnectorWorker")
_LLM_ARGS = SimpleNamespace(
    model="model",
    kv_cache_config=SimpleNamespace(tokens_per_block=BLOCK),
    kv_connector_config=None,
    tensor_parallel_size=1,
    pipeline_parallel_size=1,
)


def first_step(length: int, *, stored: int = 0, chunk: int | None = None, **request: Any) -> Any:
    """Runs a request's first step. Returns the mock, which has the calls that were made on it."""
    server = MagicMock()
    server.get_chunk_size().result.return_value = BLOCK
    server.query_prefetch_status().result.return_value = stored // BLOCK
    with patch.object(import_module(_MODULE).RequestClientFactory, "create", return_value=server):
        scheduler, worker = (half(_LLM_ARGS) for half in _CLASSES)
    worker._device, worker._event_backend = "cpu", MagicMock()

    tokens, scheduled = list(range(length)), chunk or length - stored
    asked = SimpleNamespace(request_id=1, get_tokens=lambda beam: tokens, **request)
    scheduler.get_num_new_matched_tokens(asked, 0)
    pages = -(-(stored + scheduled) // BLOCK)
    new = SimpleNamespace(
        request_id=1,
        new_tokens=tokens,
        new_block_ids=list(range(1, 1 + pages)),
        computed_position=0,
        num_scheduled_tokens=scheduled,
    )
    worker.bind_connector_meta(scheduler.build_connector_meta(SimpleNamespace(new_requests=[new])))
    worker.start_load_kv(None)
    worker.wait_for_save(None)
    return server


def verdict(shows: bool) -> int:
    print(f"LMCache {lmcache.__version__}: the bug {'shows' if shows else 'does not show'}.")
    return 0 if shows else 1
