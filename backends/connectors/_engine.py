"""What the scripts share: vLLM's scheduler and a connector's two halves, with no GPU or model."""

import json
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")

import torch
import vllm
from vllm import config as configs
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.forward_context import set_forward_context
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

BLOCK, HEADS, HEAD_SIZE = 16, 4, 8
PROMPT = list(range(3 * BLOCK + 2))
IS_BEFORE_0_35 = hasattr(specs, "KVCacheGroupSpec")
"""The scripts run on 0.33.0 and on 0.36.0."""


class EmptyForCausalLM(torch.nn.Module):
    def __init__(self, vllm_config: object, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: object) -> None: ...
    def forward(self, input_ids: object, positions: object) -> None: ...
    def compute_logits(self, hidden_states: object) -> None: ...


vllm.ModelRegistry.register_model(EmptyForCausalLM.__name__, EmptyForCausalLM)
kv_cache_utils.init_none_hash(sha256)


def _config(model: str, dtype: str, block: int, budget: int, transfer: Any) -> Any:
    with TemporaryDirectory() as folder:
        description = {"architectures": [EmptyForCausalLM.__name__], "model_type": "llama"}
        Path(folder, "config.json").write_text(json.dumps(description))
        config = configs.VllmConfig(
            model_config=configs.ModelConfig(folder, skip_tokenizer_init=True, dtype=dtype),
            device_config=configs.DeviceConfig("cpu"),
            cache_config=configs.CacheConfig(block_size=block, enable_prefix_caching=True),
            scheduler_config=configs.SchedulerConfig(
                max_model_len=2048,
                is_encoder_decoder=False,
                async_scheduling=False,
                max_num_seqs=4,
                max_num_batched_tokens=budget,
            ),
            kv_transfer_config=transfer,
        )
    config.model_config.model = model
    return config


def _groups(block: int, dtype: torch.dtype, *, mamba: bool, window: int) -> list[Any]:
    """One layer of attention, and with `mamba` a recurrent one whose page is as large."""
    page = {"block_size": block, "num_kv_heads": HEADS, "head_size": HEAD_SIZE, "dtype": dtype}
    state = {"block_size": block, "shapes": ((2 * block * HEADS * HEAD_SIZE,),), "dtypes": (dtype,)}
    if IS_BEFORE_0_35:
        spec = specs.FullAttentionSpec(**page)
        if window:
            spec = specs.SlidingWindowSpec(**page, sliding_window=window)
        attention = specs.KVCacheGroupSpec(["layers.0"], spec)
        spec = specs.MambaSpec(**state, mamba_cache_mode="align")
        recurrent = specs.KVCacheGroupSpec(["layers.1"], spec)
    else:
        spec = specs.AttentionSpec(**page)
        layer = managers.FullAttentionManager.layer_config(spec)
        if window:
            layer = managers.SlidingWindowManager.layer_config(spec, sliding_window=window)
        attention = specs.KVCacheGroup.from_layers({"layers.0": layer})
        spec = specs.MambaSpec(**state)
        layer = managers.MambaManager.layer_config(spec, enable_prefix_caching=True)
        recurrent = specs.KVCacheGroup.from_layers({"layers.1": layer})
    return [attention, recurrent] if mamba else [attention]


def _plans(config: Any, groups: list[Any], blocks: int) -> tuple[Any, Any]:
    """The scheduler's `KVCacheConfig` and the worker's, from vLLM's own planner."""
    config.cache_config.num_gpu_blocks = blocks
    if IS_BEFORE_0_35:
        config.cache_config.num_gpu_blocks_override = blocks
        plan = kv_cache_planning.get_kv_cache_config_from_groups(config, groups, 0)
        return plan, plan
    # The planner refuses a pool that cannot hold the longest request, so it plans a larger one.
    config.cache_config.num_gpu_blocks_override = 2 * config.model_config.max_model_len
    layers = dict.fromkeys(name for group in groups for name in group.layer_names)
    for_scheduler, (for_worker,) = kv_cache_planning.plan_kv_cache(config, [layers], [0], groups)
    for_scheduler.num_blocks = blocks
    return for_scheduler, for_worker


class Engine:
    """vLLM's scheduler and a connector. With `worker=False`, the script plays the worker."""

    def __init__(
        self,
        connector: str,
        extra: dict[str, Any],
        *,
        model: str = "model",
        dtype: str = "float16",
        layout: str = "LBHNC",
        block: int = BLOCK,
        blocks: int = 16,
        budget: int = 2048,
        mamba: bool = False,
        window: int = 0,
        worker: bool = True,
    ) -> None:
        transfer = configs.KVTransferConfig(
            kv_connector=connector, kv_connector_extra_config=extra, kv_role="kv_both"
        )
        self.config = config = _config(model, dtype, block, budget, transfer)
        self._block = block
        groups = _groups(block, config.model_config.dtype, mamba=mamba, window=window)
        cache = config.cache_config
        cache.kv_cache_layout, cache.mamba_cache_mode = layout, "align" if mamba else "none"
        scheduler_plan, plan = _plans(config, groups, blocks + 1)  # One more is the null block.
        if worker:
            caches = allocate_kv_cache(plan, "cpu", cache.get_resolved_kv_cache_layout())
            self.kv = caches["layers.0"]
            """The attention layer's KV, as `[block, head, slot, content]` in any layout."""
            layer = SimpleNamespace(kv_cache=self.kv)
            config.compilation_config.static_forward_context = {"layers.0": layer}
            self._worker = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, plan)
            kv_transfer_state._KV_CONNECTOR_AGENT = self._worker
            axes = self.kv.shape, self.kv.stride()  # LMCache sorts a CPU tensor's axes.
            if IS_BEFORE_0_35:
                self._runner = ActiveKVConnector(config, caches)
            else:
                self._runner = ActiveKVConnector(config, plan, caches, output_copy_stream=None)
            self.kv = self.kv.as_strided(*axes)
        outputs = StructuredOutputManager(config)
        self.scheduler = Scheduler(config, scheduler_plan, outputs, block_size=block)

    def add(self, name: str, prompt: list[int] = PROMPT, **details: Any) -> Any:
        hasher = kv_cache_utils.get_request_block_hasher(self._block, sha256)
        sampling = vllm.SamplingParams(max_tokens=1)
        request = Request(name, prompt, sampling, None, block_hasher=hasher, **details)
        self.scheduler.add_request(request)
        return request

    def report(self, step: Any, from_worker: Any = None) -> None:
        names, requests = list(step.num_scheduled_tokens), self.scheduler.requests
        sampled = [[] if requests[name].is_prefill_chunk else [7] for name in names]
        fields: dict[str, object] = {"req_ids": names, "sampled_token_ids": sampled}
        if IS_BEFORE_0_35:
            fields["req_id_to_index"] = {name: row for row, name in enumerate(names)}
        output = ModelRunnerOutput(**fields)
        output.kv_connector_output = from_worker or KVConnectorOutput()
        self.scheduler.update_from_output(step, output)

    def step(self) -> dict[str, tuple[int, list[float]]]:
        """Run one step, in which a token's KV is its position.

        Returns each scheduled request's first position, and the KV that it holds before that.
        """
        step, found = self.scheduler.schedule(), {}
        with set_forward_context({"layers.0": object()}, self.config):
            self._runner.pre_forward(step)
            for name, count in step.num_scheduled_tokens.items():
                stop = self.scheduler.requests[name].num_computed_tokens
                table = torch.tensor(self.scheduler.kv_cache_manager.get_block_ids(name)[0])
                positions = torch.arange(stop)
                pages, slots = table[positions // self._block], positions % self._block
                new = slice(stop - count, stop)
                self.kv[pages[new], :, slots[new]] = positions[new, None, None].to(self.kv.dtype)
                found[name] = stop - count, self.kv[pages, -1, slots, 0][: stop - count].tolist()
            self._worker.save_kv_layer("layers.0", self.kv, object())
        self.report(step, self._runner.post_forward(step.finished_req_ids))
        return found

    def serve(self, name: str, prompt: list[int] = PROMPT, **details: Any) -> tuple[int, bool]:
        """The request's hit, and whether that holds the KV that this engine would compute."""
        self.add(name, prompt, **details)
        firsts: list[tuple[int, list[float]]] = []
        while self.scheduler.has_requests():
            firsts += self.step().values()
            time.sleep(0.01)
        hit, held = firsts[0]
        return hit, held == list(range(hit))

    def abort(self, name: str) -> None:
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def close(self) -> None:
        if hasattr(self, "_worker"):
            self._worker.shutdown()
        self.scheduler.shutdown()


def verdict(shows: bool) -> int:
    """The exit status: 0 while the bug shows."""
    print(f"With vLLM {vllm.__version__}, the bug {'shows' if shows else 'does not show'}.")
    return 0 if shows else 1
