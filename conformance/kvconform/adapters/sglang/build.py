"""Builds SGLang's pools and cache for a model, as its server does at start-up."""

import json
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool, MHATokenToKVPool, ReqToTokenPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from kvconform.adapters import is_caching
from kvconform.adapters.connectors import ConnectorOptions
from kvconform.adapters.sglang import release
from kvconform.protocol import DeviceError, Setup

# The running state, the slot for its next snapshot, and the snapshot that it keeps locked.
_STATES_PER_REQUEST = 3


def build_cache(setup: Setup, core: str, *, takes_media: bool = True) -> Any:
    """A `UnifiedRadixCache`, through which its pools can be reached."""
    page = setup.tokens_per_block
    kinds = {layer.kind for layer in setup.layers}
    caching = is_caching(setup)
    has_states = "recurrent" in kinds
    # A window pool maps from the full one, so without full layers the windows stay in that.
    has_windows = kinds >= {"full", "window"}
    longest = setup.llm_args["max_seq_len"]
    # A model of states alone still takes a slot for each token, which costs no memory.
    tokens = longest if kinds == {"recurrent"} else _pages(setup, "full") * page
    window_tokens = _pages(setup, "window") * page if has_windows else 0

    publish_server_args(setup)
    # SGLang has one window for all layers, and does not count the token being computed in it.
    window = max(layer.window for layer in setup.layers) - 1
    tensors = _tensors(setup, tokens) if "connector" in setup.options else None
    params = CacheInitParams(
        disable=not caching,
        req_to_token_pool=_rows(setup, min(tokens, longest) + page, has_states),
        token_to_kv_pool_allocator=_allocator(tokens, window_tokens, page, tensors),
        page_size=page,
        is_eagle=any(layer.is_draft for layer in setup.layers),
        enable_mamba_extra_buffer=has_states and caching,
        sliding_window_size=window if has_windows else None,
        **(release.MEDIA_OPTIONS if takes_media else {}),
    )
    context = SimpleNamespace(
        server_args=release.published(),
        params=params,
        is_hybrid_swa=has_windows,
        is_hybrid_ssm=has_states,
        enable_hierarchical_cache=bool(setup.store),
        model_config=None,
        tp_worker=SimpleNamespace(register_hicache_layer_transfer_counter=lambda counter: None),
    )
    cache = release.new_cache(context, core)
    if release.has_tree(cache) and release.core_of(cache) != core:
        raise DeviceError(
            f"SGLang cannot use its {core} core here, and took the other. "
            "Pass --impl-option core=python to test that one."
        )
    return cache


def publish_server_args(setup: Setup) -> None:
    """Set SGLang's global server arguments for this setup.

    Two managers may be alive at once, so each calls this before it acts.
    """
    has_states = any(layer.kind == "recurrent" for layer in setup.layers)
    _publish(setup.tokens_per_block, is_caching(setup), has_states, **_hicache_args(setup))


def _hicache_args(setup: Setup) -> dict[str, Any]:
    if not setup.store:
        return {}
    options = ConnectorOptions.take(setup.options)[0]
    # The default threshold of 256 tokens is longer than most cases' prompts.
    extra = {"prefetch_threshold": 1, "file_storage_path": str(setup.store)}
    extra |= options.settings(setup.store)
    return {
        "enable_hierarchical_cache": True,
        "hicache_io_backend": "direct",
        "hicache_mem_layout": "layer_first",
        # The host pool lies between the device and the store, and must not be smaller than the
        # device's pool.
        "hicache_ratio": 2.0,
        "hicache_storage_backend": "file",
        "hicache_storage_backend_extra_config": json.dumps(extra),
        "hicache_storage_prefetch_policy": "wait_complete",
        "served_model_name": setup.model,
    }


@lru_cache(maxsize=1)
def _publish(page: int, caching: bool, has_states: bool, **hicache: Any) -> None:
    """Snapshots are allowed at every page, so that short cases reach them."""
    release.publish(
        device="cpu",
        attention_backend="torch_native",
        page_size=page,
        disable_radix_cache=not caching,
        disable_overlap_schedule=True,
        skip_tokenizer_init=True,
        mamba_strategy="extra_buffer" if has_states and caching else "no_buffer",
        mamba_track_interval=page,
        mamba_chunk=page,
        **hicache,
    )


def _pages(setup: Setup, kind: str) -> int:
    """Return the size, in pages, of the pool for this kind of layer.

    `pool_ratio` stands in for `--swa-full-tokens-ratio` and `--mamba-full-memory-ratio`.
    """
    kinds = [layer.kind for layer in dict.fromkeys(setup.layers)]
    ratios = setup.llm_args["kv_cache_config"].get("pool_ratio")
    if not ratios or kind not in kinds:
        return setup.blocks
    return max(1, int(round(setup.blocks * len(kinds) * ratios[kinds.index(kind)], 6)))


def _tensors(setup: Setup, tokens: int) -> Any:
    """Make KV tensors for HiCache. Each of four heads holds 16 bits of a slot's fingerprint."""
    is_bfloat = setup.llm_args["kv_cache_config"].get("dtype") == "bfloat16"
    return MHATokenToKVPool(
        size=tokens,
        page_size=setup.tokens_per_block,
        dtype=torch.bfloat16 if is_bfloat else torch.half,
        head_num=4,
        head_dim=8,
        layer_num=len(setup.layers),
        device="cpu",
        enable_memory_saver=False,
        enable_alt_stream=False,
    )


def _allocator(tokens: int, window_tokens: int, page: int, tensors: Any) -> Any:
    if window_tokens:
        sizes = (tokens, window_tokens, page, torch.half)
        pool = SWAKVPool(*sizes, 1, 1, [0], [1], device="cpu", **release.WINDOW_POOL_OPTIONS)
        return SWATokenToKVPoolAllocator(*sizes, "cpu", pool, False)
    if page == 1:
        return TokenToKVPoolAllocator(tokens, torch.half, "cpu", tensors, False)
    return PagedTokenToKVPoolAllocator(tokens, page, torch.half, "cpu", tensors, False)


def _rows(setup: Setup, width: int, has_states: bool) -> Any:
    """The table of slots, which has a row for each request that may run at once."""
    if not has_states:
        return ReqToTokenPool(setup.max_requests, width, "cpu", False)
    running = -(-_pages(setup, "recurrent") // _STATES_PER_REQUEST)
    shape = Mamba2StateShape.create(
        tp_world_size=1,
        intermediate_size=1,
        n_groups=1,
        num_heads=1,
        head_dim=1,
        state_size=1,
        conv_kernel=2,
    )
    return HybridReqToTokenPool(
        size=min(running, setup.max_requests),
        # A checkpoint takes one more, before it unlocks the last snapshot.
        mamba_size=running * _STATES_PER_REQUEST + 1,
        mamba_spec_state_size=0,
        device="cpu",
        enable_memory_saver=False,
        cache_params=Mamba2CacheParams(shape=shape, layers=[0]),
        mamba_layer_ids=[0],
        enable_mamba_extra_buffer=is_caching(setup),
        enable_overlap_schedule=False,
        **{release.ROW_WIDTH: width},
    )
