"""Configurations from a few named parameters, which cases and walks share."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from math import gcd
from typing import Any

from kvconform.driver.config import GIVEN_FIELDS, Config
from kvconform.protocol import Capability, Layer, Setup

POLICIES = ["all_reusable", "per_request", "per_conversation"]
FULL, STATE = Layer(), Layer("recurrent")


def _window(size: int, sinks: int = 0) -> Layer:
    return Layer("window", window=max(2, size), sinks=sinks)


def _deepseek_v4(block: int) -> tuple[Layer, ...]:
    """A window, two compressed caches, and each compressor's state as a window, all keys only.

    With blocks of 128 the ratios are the model's own, 4 and 128. The finer compressor overlaps,
    so its state is twice as long.
    """
    fine = max(1, min(4, block // 2))
    windows = [_window(size) for size in (block, 2 * fine, block)]
    compressed = [Layer("compressed", ratio=ratio) for ratio in (fine, block)]
    return tuple(replace(layer, keys_only=True) for layer in windows + compressed)


SHAPES: dict[str, Callable[[int], tuple[Layer, ...]]] = {
    "llama": lambda block: (FULL, FULL),
    "gemma": lambda block: (_window(2 * block), _window(2 * block), FULL),
    "mamba-hybrid": lambda block: (STATE, STATE, FULL),
    "deepseek-v4": _deepseek_v4,
    "one-window": lambda block: (_window(2 * block), FULL),
    "short-window": lambda block: (FULL, _window(block // 2)),
    "block-window": lambda block: (FULL, _window(block)),
    "two-windows": lambda block: (_window(block + 1), _window(3 * block - 1)),
    "window-only": lambda block: (_window(block + block // 2 + 1),),
    "sinks": lambda block: (_window(block + 2, sinks=block + 1),),
    "window-of-one": lambda block: (FULL, Layer("window", window=1)),
    "near-sinks": lambda block: (_window(2 * block, sinks=1), _window(2 * block, sinks=block)),
    "compressed-only": lambda block: (Layer("compressed", ratio=2 - block % 2),),
    "state-only": lambda block: (STATE,),
    "three-kinds": lambda block: (FULL, _window(block + 2), STATE),
}
"""Mixes of layers. Each is a function of the block size."""


def _in_blocks_of(layer: Layer, block: int, parts: int) -> Layer:
    """The layer, with the block size divided by the greatest common divisor of it and `parts`."""
    return replace(layer, tokens_per_block=block // gcd(block, parts))


UNEVEN_SHAPES: dict[str, Callable[[int], tuple[Layer, ...]]] = {
    "small-window-blocks": lambda block: (FULL, _in_blocks_of(_window(2 * block), block, 2)),
    "small-full-blocks": lambda block: (_window(2 * block + 1), _in_blocks_of(FULL, block, 2)),
    "three-block-sizes": lambda block: (
        _in_blocks_of(_window(block + 2), block, 4),
        _in_blocks_of(FULL, block, 2),
        FULL,
    ),
    "uncached-window": lambda block: (replace(_window(block), is_cached=False), FULL),
}
"""The shapes that need `group_block_sizes`."""
DRAFT_SHAPES: dict[str, Callable[[int], tuple[Layer, ...]]] = {
    "eagle": lambda block: (FULL, replace(FULL, is_draft=True)),
    "eagle-on-windows": lambda block: (_window(2 * block), FULL, replace(FULL, is_draft=True)),
    "eagle-on-states": lambda block: (STATE, FULL, replace(FULL, is_draft=True)),
}
"""The shapes that need `draft_cache`."""
SIZED_SHAPES: dict[str, Callable[[int], tuple[Layer, ...]]] = {
    "unequal-heads": lambda block: (FULL, replace(FULL, heads=4), replace(FULL, heads=2)),
    "wide-windows": lambda block: (FULL, replace(_window(2 * block), heads=3), _window(2 * block)),
    "large-state": lambda block: (replace(STATE, heads=2 * block), FULL),
}
"""The shapes that need `byte_budget`."""
ALL_SHAPES = SHAPES | UNEVEN_SHAPES | DRAFT_SHAPES | SIZED_SHAPES

_SETTINGS = {
    "block": "tokens_per_block",
    "reuse": "enable_block_reuse",
    "partial": "enable_partial_reuse",
    "copy": "copy_on_partial_reuse",
    "policy": "block_reuse_config.policy",
    "turns": "block_reuse_config.max_num_turns",
    "drop_extended": "block_reuse_config.drop_extended_turns",
    "branches": "block_reuse_config.enable_branch_snapshot",
    "least_offloaded": "cold_tier_offload_min_priority",
    "write_through": "disk_write_through",
    "keep_copy": "disk_keep_copy_after_restore",
    "protected": "disk_protected_copy_fraction",
    "events": "event_buffer_max_size",
    "rewind": "block_reuse_config.swa_endpoint_rewind_tokens",
    "dtype": "dtype",
    "most_bytes": "max_gpu_total_bytes",
    "memory_fraction": "free_gpu_memory_fraction",
}


FORMS: dict[str, tuple[Capability, dict[str, Any]]] = {
    "layout": (Capability.LAYOUTS, {"other_layout": True}),
    "float16": (Capability.DTYPE, {"dtype": "float16"}),
    "bfloat16": (Capability.DTYPE, {"dtype": "bfloat16"}),
    "ranks": (Capability.RANKS, {"ranks": 2}),
    "scales": (Capability.SCALES, {"scales": True}),
}
"""The ways in which KV can lie in a backend's tensors, with the parameters that choose each."""

BUDGETS = {"one-rank": (1,), "first-has-more": (2, 1), "last-has-more": (1, 1, 3)}
"""Each rank's memory, as a multiple of the bytes that the case's pool takes."""

SNAPSHOTS: dict[str, Callable[[int], dict[str, Any]]] = {
    "usual": lambda block: {
        "periodic_snapshot_interval": 4 * block,
        "additional_snapshot_offsets_from_end": [0],
    },
    "none": lambda block: {},
    "aligned": lambda block: {"periodic_snapshot_interval": 2 * block},
    "unaligned": lambda block: {"periodic_snapshot_interval": block + block // 2 + 1},
    "from-start": lambda block: {
        "additional_snapshot_offsets_from_start": [1, block + 1, 3 * block, 1000 * block]
    },
    "from-end": lambda block: {
        "additional_snapshot_offsets_from_end": [0, 1, 2 * block, 1000 * block]
    },
    "branch": lambda block: {
        "additional_snapshot_offsets_from_end": [0],
        "enable_branch_snapshot": True,
    },
}


def _uneven_shares(layers: tuple[Layer, ...], block: int) -> list[float]:
    """By kind, the shares of memory that give windows fewer pages, and states far fewer."""
    sizes: Counter[Layer] = Counter()
    for layer in layers:
        slots = 1 if layer.kind == "recurrent" else block // layer.ratio
        sizes[layer] += layer.planes * slots * {"window": 3, "recurrent": 1}.get(layer.kind, 4)
    return [size / sizes.total() for size in sizes.values()]


def take_config(arguments: dict[str, Any], layers: tuple[Layer, ...] = ()) -> Config:
    """Build a `Config` from named parameters, and remove those from `arguments`.

    Without `layers`, the parameter `shape` chooses them.
    """
    pages = arguments.pop("pages", 48)
    if most_tokens := arguments.pop("most_tokens", None):
        pages = min(pages, most_tokens // arguments["block"])
    tokens = pages * arguments["block"]
    # Upstream refuses to resume requests in a pool that is 95% full, unless it is told otherwise.
    cache: dict[str, Any] = {"max_tokens": tokens, "max_util_for_resume": 1.0}
    for name, path in _SETTINGS.items():
        if (value := arguments.pop(name, None)) is not None:
            *sections, key = path.split(".")
            section = cache.setdefault(sections[0], {}) if sections else cache
            section[key] = value
    if cache.get("disk_write_through"):
        cache["disk_io_threads"] = 1  # Upstream writes through only in the background.
    shape, snapshots = arguments.pop("shape", "llama"), arguments.pop("snapshots", "usual")
    layers = layers or ALL_SHAPES[shape](cache["tokens_per_block"])
    if arguments.pop("scales", False):
        layers = tuple(replace(layer, scales=True) for layer in layers)
    if any(layer.kind == "recurrent" for layer in layers):
        cache["mamba_state_config"] = SNAPSHOTS[snapshots](cache["tokens_per_block"])
    if arguments.pop("uneven", False):
        cache["pool_ratio"] = _uneven_shares(layers, cache["tokens_per_block"])
    llm_args = {"max_seq_len": arguments.pop("max_seq_len", 16 * tokens), "kv_cache_config": cache}
    if max_batch_size := arguments.pop("max_batch_size", None):
        llm_args["max_batch_size"] = max_batch_size
    for tier in ("host", "disk"):
        if blocks := arguments.pop(tier, 0):
            cache[f"{tier}_cache_size"] = blocks * Setup(llm_args, layers).block_bytes
    fields = {name: arguments.pop(name) for name in GIVEN_FIELDS if name in arguments}
    if budget := arguments.pop("budget", None):
        block_bytes = Setup(llm_args, layers).block_bytes
        # Half a block more, so that no size of page divides it.
        whole = pages * block_bytes + block_bytes // 2
        fields["rank_bytes"] = tuple(whole * share for share in BUDGETS[budget])
        cache["max_tokens"] *= 4  # So that it is the bytes that limit the pools.
    return Config(llm_args, layers, **fields)
