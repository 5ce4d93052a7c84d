"""Shows, with SGLang's calls alone, that a Mamba hybrid reuses draft KV made for another token.

EAGLE's or MTP's KV at a position depends on the next token, so the tree keys each position by a
pair of tokens. `UnifiedTreeCore` turns that off when it holds states. A hit then takes in the last
shared position, whose draft KV was computed with the token that the other prompt went on with.
"""

import sys
from array import array
from types import SimpleNamespace
from typing import Any

import sglang
import torch
from transformers.utils import is_torchvision_available

from kvconform.adapters.stand_ins import stand_in_if_missing

# SGLang imports torchvision. Transformers has to see first that it is missing.
if not is_torchvision_available():
    stand_in_if_missing("torchvision")

from sglang.srt.mem_cache import allocator, memory_pool, registry
from sglang.srt.mem_cache.base_prefix_cache import InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.runtime_context import get_context
from state_is_cached_under_a_shorter_prefix import rows_with_states

SHARED = list(range(64))


def hit_after_the_shared_tokens(server_args: Any, *, has_states: bool) -> int:
    slots = allocator.TokenToKVPoolAllocator(200, torch.half, "cpu", None, False)
    rows = rows_with_states() if has_states else memory_pool.ReqToTokenPool(1, 200, "cpu", False)
    slots.state = rows.state
    context = SimpleNamespace(
        server_args=server_args,
        params=CacheInitParams(
            False, rows, slots, 1, is_eagle=True, enable_mamba_extra_buffer=has_states
        ),
        is_hybrid_swa=False,
        is_hybrid_ssm=has_states,
        enable_hierarchical_cache=False,
        model_config=None,
    )
    cache = registry.create_unified_radix_cache(context)
    # Alice went on with token 100. A pair for each position takes that token into her key.
    key = RadixKey(array("q", [*SHARED, 100] if cache.tree_core.is_eagle else SHARED))
    state = rows.mamba_allocator.alloc(1) if has_states else None
    cache.insert(InsertParams(key=key, value=slots.alloc(len(SHARED)), mamba_value=state))
    found = cache.match_prefix(MatchPrefixParams(RadixKey(array("q", [*SHARED, 101, 102]))))
    model = "a hybrid" if has_states else "attention alone"
    print(f"{model}: of {len(SHARED)} shared tokens, bob reuses {found.device_prefix_len}")
    return int(found.device_prefix_len)


def main() -> int:
    settings = {"mamba_radix_cache_strategy": "extra_buffer", "_mamba_cache_chunk_size": 64}
    server_args = (
        get_context().override_server_args(device="cpu", page_size=1, **settings).install()
    )
    hits = [hit_after_the_shared_tokens(server_args, has_states=has) for has in (False, True)]
    shows = hits == [len(SHARED) - 1, len(SHARED)]
    print(f"SGLang {sglang.__version__}: the bug {'shows' if shows else 'does not show'}.")
    return 0 if shows else 1


if __name__ == "__main__":
    sys.exit(main())
