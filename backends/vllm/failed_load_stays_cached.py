"""Shows, with vLLM's calls alone, that blocks whose load failed stay in its prefix cache.

A connector offers three blocks for a synchronous load, and the worker reports them invalid.
Under `kv_load_failure_policy="recompute"` the scheduler rewinds the request and counts on it to
rewrite them. If it is aborted first, nobody does, and the next request with that prompt hits them.

Exits with 0 if the bug shows. It needs no GPU and no model.
"""

import json
import os
import sys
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
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

BLOCK = 16
POOL_BLOCKS = 32
LOADED_BLOCKS = 3
PROMPT = list(range(5 * BLOCK + 2))


class EmptyForCausalLM(torch.nn.Module):
    """The scheduler wants a model, and never calls it."""

    def __init__(self, vllm_config: object, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: object) -> None: ...
    def forward(self, input_ids: object, positions: object) -> None: ...
    def compute_logits(self, hidden_states: object) -> None: ...


class OffersToAlice(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    def get_num_new_matched_tokens(self, request: Any, computed: int) -> tuple[int, bool]:
        return (LOADED_BLOCKS * BLOCK if request.request_id == "alice" else 0), False

    def build_connector_meta(self, scheduler_output: object) -> Any:
        return base.KVConnectorMetadata()

    def request_finished_all_groups(self, request: object, blocks: object) -> tuple[bool, None]:
        return False, None

    def _ignore(self, *arguments: object, **keywords: object) -> None: ...

    update_state_after_alloc = _ignore
    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _ignore


def new_scheduler(policy: str) -> Any:
    with TemporaryDirectory() as folder:
        model = {"architectures": [EmptyForCausalLM.__name__], "model_type": "llama"}
        Path(folder, "config.json").write_text(json.dumps(model))
        config = configs.VllmConfig(
            model_config=configs.ModelConfig(folder, skip_tokenizer_init=True, dtype="float16"),
            device_config=configs.DeviceConfig("cpu"),
            cache_config=configs.CacheConfig(block_size=BLOCK, enable_prefix_caching=True),
            scheduler_config=configs.SchedulerConfig(
                max_model_len=2048, is_encoder_decoder=False, async_scheduling=False
            ),
            kv_transfer_config=configs.KVTransferConfig(
                kv_connector=OffersToAlice.__name__,
                kv_connector_module_path=__name__,
                kv_role="kv_both",
                kv_load_failure_policy=policy,
            ),
        )
    config.cache_config.num_gpu_blocks = POOL_BLOCKS
    spec = specs.FullAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=4, dtype=torch.half)
    cache = specs.KVCacheConfig(POOL_BLOCKS, [], [specs.KVCacheGroupSpec(["layer"], spec)])
    return Scheduler(config, cache, StructuredOutputManager(config), block_size=BLOCK)


def schedule(scheduler: Any, name: str) -> Any:
    hasher = get_request_block_hasher(BLOCK, sha256)
    scheduler.add_request(Request(name, PROMPT, vllm.SamplingParams(), None, block_hasher=hasher))
    return scheduler.schedule()


def invalid_blocks_that_bob_hits(policy: str) -> set[int]:
    scheduler = new_scheduler(policy)
    step = schedule(scheduler, "alice")
    invalid = set(step.scheduled_new_reqs[0].block_ids[0][:LOADED_BLOCKS])
    output = ModelRunnerOutput(["alice"], {"alice": 0}, sampled_token_ids=[[7]])
    output.kv_connector_output = KVConnectorOutput(invalid_block_ids=invalid)
    scheduler.update_from_output(step, output)
    scheduler.finish_requests("alice", RequestStatus.FINISHED_ABORTED)

    (bob,) = schedule(scheduler, "bob").scheduled_new_reqs
    hit = invalid.intersection(bob.block_ids[0][: bob.num_computed_tokens // BLOCK])
    print(f"{policy}: bob skips {bob.num_computed_tokens} tokens; invalid blocks: {sorted(hit)}")
    return hit


def main() -> int:
    vllm.ModelRegistry.register_model(EmptyForCausalLM.__name__, EmptyForCausalLM)
    init_none_hash(sha256)
    # The policy "fail" evicts the blocks, which shows that they are reported as vLLM expects.
    control, hit = invalid_blocks_that_bob_hits("fail"), invalid_blocks_that_bob_hits("recompute")
    shows = bool(hit) and not control
    print(f"vLLM {vllm.__version__}: the bug {'shows' if shows else 'does not show'}.")
    return 0 if shows else 1


if __name__ == "__main__":
    sys.exit(main())
