"""Shows, with SGLang's calls alone, that a Mamba state can be cached under too short a prefix.

With `--enable-mixed-chunk`, each decoding request takes a token from the chunk budget, and
`add_chunked_req` then ends a chunk inside a page. The next chunk asks for a snapshot a whole number
of pages after its own start. The checkpoint rounds the key down to a page, and keeps that state.
"""

import sys
from array import array
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import sglang
import torch
from transformers.utils import is_torchvision_available

from kvconform.adapters.stand_ins import stand_in_if_missing

# SGLang imports torchvision. Transformers has to see first that it is missing.
if not is_torchvision_available():
    stand_in_if_missing("torchvision")

from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.mem_cache import allocator, common, memory_pool, registry
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

IS_BEFORE_1_0 = find_spec("sglang.srt.managers.schedule_policy") is not None
if IS_BEFORE_1_0:
    from sglang.srt.managers.schedule_batch import FINISH_LENGTH
    from sglang.srt.managers.schedule_policy import PrefillAdder
else:
    from sglang.srt.managers.req_types import FINISH_LENGTH
    from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder

PAGE = 64
CHUNK_BUDGET = 256
PROMPT = list(range(800))
MODEL = SimpleNamespace(
    vocab_size=1000, token_id_vocab_size=1000, is_encoder_decoder=False, hf_text_config=None
)


def rows_with_states() -> Any:
    shape = Mamba2StateShape.create(
        tp_world_size=1,
        intermediate_size=1,
        n_groups=1,
        num_heads=1,
        head_dim=1,
        state_size=1,
        conv_kernel=2,
    )
    return memory_pool.HybridReqToTokenPool(
        size=4,
        mamba_size=32,
        mamba_spec_state_size=0,
        device="cpu",
        enable_memory_saver=False,
        cache_params=Mamba2CacheParams(shape=shape, layers=[0]),
        mamba_layer_ids=[0],
        enable_mamba_extra_buffer=True,
        **{"max_context_len" if IS_BEFORE_1_0 else "row_width": 1024},
    )


def new_cache(server_args: Any) -> Any:
    rows = rows_with_states()
    pages = allocator.PagedTokenToKVPoolAllocator(8192, PAGE, torch.half, "cpu", None, False)
    if not IS_BEFORE_1_0:
        pages.state = rows.state
    context = SimpleNamespace(
        server_args=server_args,
        params=CacheInitParams(False, rows, pages, PAGE, enable_mamba_extra_buffer=True),
        is_hybrid_swa=False,
        is_hybrid_ssm=True,
        enable_hierarchical_cache=False,
        model_config=None,
    )
    return registry.create_unified_radix_cache(context)


def new_request(name: str, tokens: list[int], cache: Any) -> Any:
    request = Req(name, "", array("q", tokens), SamplingParams(max_new_tokens=1))
    request.init_next_round_input(cache)
    return request


def new_batch(requests: list[Any], cache: Any) -> Any:
    rows, pages = cache.req_to_token_pool, cache.token_to_kv_pool_allocator
    overlap = {"enable_overlap": False} if IS_BEFORE_1_0 else {}
    return ScheduleBatch.init_new(
        requests, rows, pages, cache, MODEL, spec_algorithm=SpeculativeAlgorithm.NONE, **overlap
    )


def hit_and_state(server_args: Any, decoding: int) -> tuple[int, int]:
    """A later request's hit, and how many tokens are in the state that it resumes from."""
    cache = new_cache(server_args)
    pages = cache.token_to_kv_pool_allocator
    alice = new_request("alice", PROMPT, cache)
    tokens_in_slot = {}
    while alice.prefix_len < len(PROMPT):
        adder = PrefillAdder(PAGE, cache, pages, None, 1.0, 16384, CHUNK_BUDGET, decoding)
        if alice.kv.holds_kv:
            alice.init_next_round_input()
            adder.add_chunked_req(alice)
        else:
            adder.add_one_req(alice, has_chunked_req=False, truncation_align_size=None)
        batch = new_batch(adder.can_run_list, cache)
        batch.prepare_for_extend()
        if batch.mamba_track_mask:
            tokens_in_slot[int(batch.mamba_track_indices)] = alice.kv.mamba_last_track_seqlen
        common.checkpoint_kv_cache(alice, cache)
    # From 1.0 on, a state enters the tree only when its request ends.
    alice.finished_reason = FINISH_LENGTH(0)
    common.release_kv_cache(alice, cache, checkpoint=True)
    bob = new_request("bob", [*PROMPT, 0], cache)
    return bob.prefix_len, tokens_in_slot[int(bob.kv.mamba_cow_src_index)]


def main() -> int:
    override = get_context().override_server_args(
        device="cpu",
        attention_backend="torch_native",
        page_size=PAGE,
        mamba_radix_cache_strategy="extra_buffer",
        _mamba_cache_chunk_size=PAGE,
    )
    server_args = override.install()
    found = {decoding: hit_and_state(server_args, decoding) for decoding in (0, 1)}
    for decoding, (hit, state) in found.items():
        print(f"{decoding} decoding: bob skips {hit} tokens, with the state after {state}")
    shows = [hit != state for hit, state in found.values()] == [False, True]
    print(f"SGLang {sglang.__version__}: the bug {'shows' if shows else 'does not show'}.")
    return 0 if shows else 1


if __name__ == "__main__":
    sys.exit(main())
