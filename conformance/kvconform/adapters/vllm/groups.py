"""The suite's layers, as the `KVCacheConfig` that vLLM's scheduler is given."""

from copy import copy
from dataclasses import replace
from typing import Any

from kvconform.adapters import is_caching, layers_by_kind
from kvconform.adapters.vllm import release
from kvconform.adapters.vllm.config import engine_config
from kvconform.adapters.vllm.model import HEAD_SIZE, HEADS, dtype_of, layer_name, max_model_len
from kvconform.protocol import Layer, Setup, UnsupportedSetupError

_ELEMENTS_IN_EIGHT_BYTES = 4


def block_size(layer: Layer, setup: Setup) -> int:
    # Without prefix caching, vLLM gives a request one Mamba block for its whole life.
    if layer.kind == "recurrent" and not is_caching(setup):
        return max_model_len(setup)
    return layer.tokens_per_block or setup.tokens_per_block


def _page(layer: Layer, setup: Setup) -> dict[str, Any]:
    """The fields of the layer's spec that say how large a page is."""
    if setup.rank_bytes:
        heads, head_size, state_slots = layer.heads, _ELEMENTS_IN_EIGHT_BYTES, 1
    else:  # Pages of all kinds have one size, as vLLM's planner would pad them to.
        heads, head_size, state_slots = HEADS // setup.ranks, HEAD_SIZE, 2 * setup.tokens_per_block
    size, dtype = block_size(layer, setup), dtype_of(setup)
    if layer.kind == "recurrent":
        shape = (state_slots * heads * head_size,)
        return {"block_size": size, "shapes": (shape,), "dtypes": (dtype,)}
    return {"block_size": size, "num_kv_heads": heads, "head_size": head_size, "dtype": dtype}


def with_given_blocks(setup: Setup, retention: int | None) -> Any:
    """Build a `KVCacheConfig` with room for `setup.blocks` blocks in each group.

    Layers of one kind form one group, whether they are the target model's or the draft model's.
    """
    members = layers_by_kind(replace(layer, is_draft=False) for layer in setup.layers)
    caching = is_caching(setup)
    groups = [
        release.group(list(map(layer_name, indices)), layer, _page(layer, setup), caching=caching)
        for layer, indices in members.items()
    ]
    size = setup.tokens_per_block
    pages_per_block = sum(size // (layer.tokens_per_block or size) for layer in members)
    # All groups draw on one pool, whose first block is the null block.
    return release.cache_config(setup.blocks * pages_per_block + 1, groups, retention)


def within_budget(setup: Setup, retention: int | None) -> tuple[Any, int]:
    """Have vLLM's planner build the `KVCacheConfig`. Also return the bytes of one block."""
    from vllm.v1.core import kv_cache_planning as planning

    config = engine_config(setup, is_async=False)
    config.cache_config.kv_cache_layout = "LBNHC"
    config.scheduler_config.disable_hybrid_kv_cache_manager = False  # As it is on a GPU.
    config.model_config.max_model_len = 1  # The planner refuses a pool smaller than this.
    caching = is_caching(setup)
    layers = {
        layer_name(index): release.layer_config(layer, _page(layer, setup), caching=caching)
        for index, layer in enumerate(setup.layers)
    }
    by_rank = [copy(layers) for _ in setup.rank_bytes]
    groups = planning.get_global_kv_cache_groups(config, by_rank)
    for group in groups:
        if group.block_size != layers[group.layer_names[0]].spec.block_size:
            raise UnsupportedSetupError("vLLM enlarges the blocks of the narrower layers")
    plan, workers = planning.plan_kv_cache(config, by_rank, list(setup.rank_bytes), groups)
    plan.prefix_cache_retention_interval = retention
    return plan, workers[0].kv_cache_tensors[0].size // plan.num_blocks
