"""SGLang's `Scheduler`, started without a model, sockets, threads or a process group."""

import json
from collections.abc import Callable
from copy import copy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.configs.model_config import ModelConfig, ModelImpl
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers import scheduler
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import get_parallel
from sglang.srt.sampling.sampling_params_pool import SamplingParamsPool

from kvconform.adapters.sglang import release
from kvconform.adapters.stand_ins import Inert

PLACEHOLDER = 999_983
"""The token that every step samples. The suite's token replaces it before it is computed.

A request's last placeholder is never replaced, so no prompt may contain this id. It is just below
1,000,000, where the ids of media begin.
"""
_UNLIMITED = 2**30
_GROUPS = ("tp", "attn_tp", "attn_cp", "pp", "world")


@cache
def _model_config(page: int) -> Any:
    description = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 2**31,
        "mamba_chunk_size": page,
    }
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(description))
        config = ModelConfig(folder)
    config._resolved_model_impl = ModelImpl.SGLANG  # Finding that out would import every model.
    return config


class _LoneRank(Inert):
    """In place of a process group."""

    cpu_group = None
    world_size = 1
    rank_in_group = 0


class _Runner(Inert):
    canary_manager = lora_manager = None
    prefill_aware_swa = False
    attn_backend = SimpleNamespace()
    ngram_embedding_manager = SimpleNamespace(prepare_for_forward=lambda batch, chunked_req: batch)
    forward_stream = torch.cpu.Stream()


class _Worker(Inert):
    model_runner = _Runner()

    def forward_batch_generation(self, batch: Any, **ranks: object) -> Any:
        sampled = torch.full((batch.batch_size(),), PLACEHOLDER)
        return GenerationBatchResult(LogitsProcessorOutput(None), next_token_ids=sampled)


class Engine(scheduler.Scheduler):  # type: ignore[misc]
    running_batch: Any
    last_batch: Any

    def __init__(self, cache: Any, has_token: Callable[[Any], bool]) -> None:
        """`has_token` says whether a running request has been told the token to compute next."""
        self._cache, self._has_token = cache, has_token
        self._idle: Any = None
        """The running requests that the last decode batch has left out, as a batch."""
        parallel = get_parallel()
        parallel.override_permanently(dp_rank=None, attn_dp_rank=0, moe_ep_rank=0)
        parallel.override_permanently(**{f"{name}_group": _LoneRank() for name in _GROUPS})
        with (
            patch.object(scheduler, "bootstrap", Inert()),
            patch.object(scheduler.kv_cache_builder, "build_kv_cache", self._built_cache),
        ):
            super().__init__(release.published(), Inert())

    def plan(self) -> Any:
        """The first half of a round of `event_loop_normal`. Returns the batch to run, or None."""
        if self._idle and self.running_batch.is_empty():
            self.running_batch = self._idle
        elif self._idle:
            self.running_batch.merge_batch(self._idle)
        self._idle = None
        # SGLang clears this only when a running request ends, and the suite may leave all idle.
        self.running_batch.batch_is_full = False
        plan = self.get_next_batch_to_run(self.running_batch, self.last_batch)
        self.running_batch = plan.running_batch
        self.last_batch = plan.batch_to_run
        return plan.batch_to_run

    def poll(self) -> None:
        """Check on HiCache's transfers, as a round of the event loop does, and plan nothing."""
        self._process_hicache_events()

    def update_running_batch(self, batch: Any) -> Any:
        """SGLang decodes every running request, so those that the suite leaves idle step aside."""
        idle = [request for request in batch.reqs if not self._has_token(request)]
        if idle:
            self._idle = copy(batch)
            self._idle.filter_batch(reqs_to_exclude=[r for r in batch.reqs if r not in idle])
            batch.filter_batch(reqs_to_exclude=idle)
        return super().update_running_batch(batch)

    def get_admission_cap(self) -> int:
        """Leave out SGLang's other limit, on a pipeline's batches, which is a global setting."""
        return int(self.max_running_requests)

    def init_model_config(self) -> None:
        self.model_config = _model_config(self._cache.page_size)

    def init_model_execution_configs(self) -> None:
        """Skip these configs. They choose kernels, and can be installed only once in a process."""

    def init_model_worker(self) -> None:
        self.tp_worker = self.model_worker = _Worker()
        self.draft_worker = self.pad_input_ids_func = self.min_free_slots_delayer = None
        self.device, self.random_seed = "cpu", 0
        self.init_streams(self.tp_worker.model_runner)
        for name in (*_GROUPS, "dp_tp"):
            setattr(self, f"{name}_group", _LoneRank())
            setattr(self, f"{name}_cpu_group", None)
        rows = self._cache.req_to_token_pool
        self.max_total_num_tokens = self._cache.token_to_kv_pool_allocator.size
        self.max_running_requests = rows.size
        self.max_req_len = self.max_req_input_len = rows.req_to_token.shape[1]
        self.max_prefill_tokens, self.max_queued_requests = _UNLIMITED, None

    def init_ipc_channels(self, port_args: object) -> None:
        self.ipc_channels = Inert()
        self.load_snapshot_writer = self.recv_from_tokenizer = None

    def init_watch_dog_memory_saver_input_blocker(self) -> None:
        self.watchdog = self.memory_saver_adapter = Inert()
        self.recv_skipper = self.input_blocker = None

    def init_startup_timing_summary(self) -> None:
        """No model has been loaded, so there is nothing to time."""

    def _built_cache(self, **settings: object) -> Any:
        cache = self._cache
        rows, allocator = cache.req_to_token_pool, cache.token_to_kv_pool_allocator
        has_windows = cache.supports_swa()
        return SimpleNamespace(
            tree_cache=cache,
            req_to_token_pool=rows,
            token_to_kv_pool_allocator=allocator,
            sampling_params_pool=SamplingParamsPool(
                num_rows=len(rows.req_to_token), vocab_size=1, device="cpu"
            ),
            disable_radix_cache=cache.disable,
            is_hybrid_ssm=cache.supports_mamba(),
            is_hybrid_swa=has_windows,
            sliding_window_size=cache.sliding_window_size if has_windows else None,
            full_tokens_per_layer=allocator.size_full if has_windows else None,
            swa_tokens_per_layer=allocator.size_swa if has_windows else None,
        )
