"""LMCache's connector for TensorRT-LLM, on a CPU. Only the way in which it shares memory differs.

It shares its pool with LMCache's server through CUDA's IPC, and on a CPU the server takes only a
tensor for each layer. So twins of the layers in shared memory are registered in place of the pool,
and are brought up to date around each transfer.
"""

# mypy: disable-error-code="import-not-found"
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch
from uuid import uuid4

import torch
from lmcache.integration.tensorrt_llm import tensorrt_mp_adapter as theirs
from lmcache.utils import EngineType
from lmcache.v1.platform.kv_wrap import wrap_one_kv_cache

Scheduler = theirs.LMCacheMPKvConnectorScheduler
_HEAD = 4
_MODEL = SimpleNamespace(hidden_size=_HEAD, num_attention_heads=1)
"""Stands in for the model's config from the Hub. A slot of the suite has one head."""


class Worker(theirs.LMCacheMPKvConnectorWorker):  # type: ignore[misc]
    def register_kv_caches(self, kv_cache_tensor: torch.Tensor) -> None:
        self._layers = torch.unflatten(kv_cache_tensor, 3, (1, -1, _HEAD)).unbind(1)
        self._twins = [layer.contiguous().clone() for layer in self._layers]
        # The server knows a worker by its process, and one process here makes many in turn.
        self._instance_id = uuid4().int % 2**31
        register = self._req_client.register_kv_cache

        def register_twins(worker: int, pool: object, model: str, ranks: int, *rest: Any) -> Any:
            shared = list(map(wrap_one_kv_cache, self._twins))
            return register(worker, shared, model, ranks, EngineType.VLLM, {"kv_layout": "HND"}, [])

        with (
            patch("transformers.AutoConfig.from_pretrained", return_value=_MODEL),
            patch.object(theirs, "RawCudaIPCWrapper"),
            patch.object(self._req_client, "register_kv_cache", register_twins),
        ):
            super().register_kv_caches(kv_cache_tensor)

    def start_load_kv(self, stream: Any) -> None:
        self._copy_to_twins()
        super().start_load_kv(stream)
        for layer, twin in zip(self._layers, self._twins, strict=True):
            layer.copy_(twin)

    def wait_for_save(self, stream: Any) -> None:
        self._copy_to_twins()
        super().wait_for_save(stream)

    def _copy_to_twins(self) -> None:
        for layer, twin in zip(self._layers, self._twins, strict=True):
            twin.copy_(layer)
