"""Drives vLLM's `Scheduler`. It picks its own batches, within the token budget that is wanted."""

import json
from collections import deque
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vllm import ModelRegistry
from vllm import config as configs
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from kvconform import protocol
from kvconform.adapters.vllm import connector
from kvconform.adapters.vllm.driver import Driver
from kvconform.adapters.vllm.model import EmptyForCausalLM

_MAX_REQUESTS = 1024


@cache
def _engine_config(
    block: int, max_model_len: int, step_tokens: int, caching: bool, has_connector: bool
) -> Any:
    # A real architecture would be inspected in a slow subprocess that needs more packages.
    ModelRegistry.register_model(EmptyForCausalLM.__name__, EmptyForCausalLM)
    description = {
        "architectures": [EmptyForCausalLM.__name__],
        "model_type": "llama",
        "max_position_embeddings": max_model_len,
    }
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(description))
        model = configs.ModelConfig(model=folder, skip_tokenizer_init=True, dtype="float16")
        transfer = configs.KVTransferConfig(
            kv_connector=connector.Relay.__name__,
            kv_connector_module_path=connector.__name__,
            kv_role="kv_both",
            kv_load_failure_policy="recompute",
        )
        return configs.VllmConfig(
            model_config=model,
            device_config=configs.DeviceConfig("cpu"),
            cache_config=configs.CacheConfig(block_size=block, enable_prefix_caching=caching),
            scheduler_config=configs.SchedulerConfig(
                max_model_len=max_model_len,
                is_encoder_decoder=False,
                max_num_seqs=_MAX_REQUESTS,
                max_num_batched_tokens=max(step_tokens, _MAX_REQUESTS),
                async_scheduling=False,
            ),
            kv_transfer_config=transfer if has_connector else None,
        )


class SchedulerDriver(Driver):
    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        step_tokens = setup.llm_args.get("max_num_tokens", self.max_model_len)
        config = _engine_config(
            self.block, self.max_model_len, step_tokens, self.caching, bool(setup.connector)
        )
        config.cache_config.num_gpu_blocks = self.cache_config.num_blocks
        aligned = self.caching and self.cache_config.has_mamba_layers
        config.cache_config.mamba_cache_mode = "align" if aligned else "none"
        self._scheduler = Scheduler(
            config, self.cache_config, StructuredOutputManager(config), block_size=self.common_block
        )
        self.manager, self.requests = self._scheduler.kv_cache_manager, self._scheduler.requests
        # The encoder budget that a multimodal model would bring.
        self._scheduler.max_num_encoder_input_tokens = self.max_model_len
        self._scheduler.encoder_cache_manager = EncoderCacheManager(self.max_model_len)
        if setup.connector:
            self._scheduler.connector.attach(setup.connector)
        self._steps: deque[Any] = deque()

    def admit(self, request: protocol.Request) -> protocol.Admission:
        self._scheduler.add_request(self.translate(request))
        return protocol.Admission.QUEUED

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        limit = self._scheduler.scheduler_config.max_num_batched_tokens
        self._scheduler.max_num_scheduled_tokens = min(sum(wanted.values()), limit)
        step = self._scheduler.schedule()
        self._steps.append(step)
        granted = {}
        for name, count in step.num_scheduled_tokens.items():
            stop = self.requests[name].num_computed_tokens
            granted[name] = range(stop - count, stop)
        copies = self.copies(step.kv_cache_block_copies or ())
        return protocol.Reservation(granted, step.preempted_req_ids or (), copies)

    def computed(self, granted: Mapping[str, range]) -> None:
        step = self._steps.popleft()
        names = list(step.num_scheduled_tokens)
        # Sampled tokens arrive through `append`, so none is reported here.
        output = ModelRunnerOutput(names, {name: index for index, name in enumerate(names)})
        if self._scheduler.connector:
            output.kv_connector_output = self._scheduler.connector.worker_output()
        self._scheduler.update_from_output(step, output)

    def release(self, request: str, reason: protocol.Reason) -> None:
        stopped = reason == "finished"
        status = RequestStatus.FINISHED_STOPPED if stopped else RequestStatus.FINISHED_ABORTED
        self._scheduler.finish_requests(request, status)

    def close(self) -> None:
        self._scheduler.shutdown()
