"""What the scripts share: vLLM's scheduler with a mock connector. It needs no GPU and no model."""

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")

import torch
import vllm
from vllm import config as configs
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

BLOCK = 16
LOADED_BLOCKS = 3
NULL_BLOCK = 0
PROMPT = list(range(5 * BLOCK + 2))

_HEADS = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 4, "dtype": torch.half}
_STATE = {"block_size": BLOCK, "shapes": ((8 * BLOCK,),), "dtypes": (torch.half,)}
if hasattr(specs, "KVCacheGroupSpec"):
    FULL = specs.FullAttentionSpec(**_HEADS)
    WINDOW = specs.SlidingWindowSpec(**_HEADS, sliding_window=BLOCK)
    MAMBA = specs.MambaSpec(**_STATE, mamba_cache_mode="align")
else:  # From 0.35.0 on, a layer names its manager.
    _PAGE = specs.AttentionSpec(**_HEADS)
    FULL = managers.FullAttentionManager.layer_config(_PAGE)
    WINDOW = managers.SlidingWindowManager.layer_config(_PAGE, sliding_window=BLOCK)
    MAMBA = managers.MambaManager.layer_config(
        specs.MambaSpec(**_STATE), enable_prefix_caching=True
    )


class EmptyForCausalLM(torch.nn.Module):
    """The scheduler wants a model, and never calls it."""

    def __init__(self, vllm_config: object, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: object) -> None: ...
    def forward(self, input_ids: object, positions: object) -> None: ...
    def compute_logits(self, hidden_states: object) -> None: ...


class OffersToAlice(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    """Has the first `LOADED_BLOCKS` of alice's prompt, until it has given them to her once."""

    loads_async = False
    _has_given = False

    def get_num_new_matched_tokens(self, request: Any, computed: int) -> tuple[int, bool]:
        if request.request_id != "alice" or self._has_given:
            return 0, False
        return LOADED_BLOCKS * BLOCK - computed, self.loads_async

    def update_state_after_alloc(self, request: object, blocks: object, external: int) -> None:
        self._has_given |= external > 0

    def build_connector_meta(self, scheduler_output: object) -> Any:
        return base.KVConnectorMetadata()

    def request_finished_all_groups(self, request: object, blocks: object) -> tuple[bool, None]:
        return False, None

    def _ignore(self, *arguments: object, **keywords: object) -> None: ...

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _ignore


vllm.ModelRegistry.register_model(EmptyForCausalLM.__name__, EmptyForCausalLM)
init_none_hash(sha256)


def _group(name: str, layer: Any) -> Any:
    if hasattr(specs, "KVCacheGroupSpec"):
        return specs.KVCacheGroupSpec([name], layer)
    return specs.KVCacheGroup.from_layers({name: layer})


def new_scheduler(
    *groups: Any,
    policy: str = "fail",
    loads_async: bool = False,
    async_scheduling: bool = False,
    free_blocks: int = 32,
) -> Any:
    with TemporaryDirectory() as folder:
        model = {"architectures": [EmptyForCausalLM.__name__], "model_type": "llama"}
        Path(folder, "config.json").write_text(json.dumps(model))
        config = configs.VllmConfig(
            model_config=configs.ModelConfig(folder, skip_tokenizer_init=True, dtype="float16"),
            device_config=configs.DeviceConfig("cpu"),
            cache_config=configs.CacheConfig(block_size=BLOCK, enable_prefix_caching=True),
            scheduler_config=configs.SchedulerConfig(
                max_model_len=2048, is_encoder_decoder=False, async_scheduling=async_scheduling
            ),
            kv_transfer_config=configs.KVTransferConfig(
                kv_connector=OffersToAlice.__name__,
                kv_connector_module_path=__name__,
                kv_role="kv_both",
                kv_load_failure_policy=policy,
            ),
        )
    layers = [_group(f"layer.{n}", layer) for n, layer in enumerate(groups)]
    cache = specs.KVCacheConfig(free_blocks + 1, [], layers)  # One more is the null block.
    config.cache_config.num_gpu_blocks = cache.num_blocks
    config.cache_config.mamba_cache_mode = "align" if cache.has_mamba_layers else "none"
    build = config.scheduler_config.get_scheduler_cls()
    scheduler = build(config, cache, StructuredOutputManager(config), block_size=BLOCK)
    scheduler.connector.loads_async = loads_async
    return scheduler


def add(scheduler: Any, name: str, prompt: list[int] = PROMPT) -> None:
    hasher = get_request_block_hasher(BLOCK, sha256)
    scheduler.add_request(Request(name, prompt, vllm.SamplingParams(), None, block_hasher=hasher))


def abort(scheduler: Any, name: str) -> None:
    scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)


def table(scheduler: Any, name: str) -> list[int]:
    return list(scheduler.kv_cache_manager.get_block_ids(name)[0])


def end_step(scheduler: Any, step: Any, **from_connector: object) -> None:
    """Each request of the step samples a token."""
    names = list(step.num_scheduled_tokens)
    fields: dict[str, object] = {"sampled_token_ids": [[7] for _ in names], "req_ids": names}
    if "req_id_to_index" in ModelRunnerOutput.__annotations__:  # Before 0.35.0.
        fields["req_id_to_index"] = {name: row for row, name in enumerate(names)}
    output = ModelRunnerOutput(**fields)
    output.kv_connector_output = KVConnectorOutput(**from_connector)
    scheduler.update_from_output(step, output)


def fail_load(scheduler: Any, step: Any) -> set[int]:
    """End the step as a worker does that could not load alice's blocks, and return those blocks."""
    invalid = set(table(scheduler, "alice")[:LOADED_BLOCKS]) - {NULL_BLOCK}
    loaded = {"alice"} if scheduler.connector.loads_async else None
    end_step(scheduler, step, finished_recving=loaded, invalid_block_ids=invalid)
    return invalid


def verdict(shows: bool) -> int:
    """The exit status: 0 while the bug shows."""
    print(f"vLLM {vllm.__version__}: the bug {'shows' if shows else 'does not show'}.")
    return 0 if shows else 1
