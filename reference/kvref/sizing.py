"""From layers and memory limits to groups and their pools."""

from collections.abc import Sequence

from kvref.config import KvCacheConfig
from kvref.errors import InvalidSetupError
from kvref.group import Group, blocks_for
from kvref.layers import Kind, Layer
from kvref.pages import PagePool

ELEMENT_BYTES = {"auto": 2, "float16": 2, "bfloat16": 2, "float32": 4, "fp8": 1}


def make_groups(
    config: KvCacheConfig, layers: Sequence[Layer], free_gpu_bytes: int | None
) -> list[Group]:
    """A group for each kind of layer. All get the same number of pages; the tightest cap wins."""
    if not layers:
        raise InvalidSetupError("a manager needs at least one layer")
    members: dict[Kind, list[int]] = {}
    for index, layer in enumerate(layers):
        members.setdefault(layer.kind, []).append(index)
    size = config.tokens_per_block
    elements = sum(layer.elements_per_slot * layer.kind.slots_per_page(size) for layer in layers)
    pages = _device_pages(config, elements * ELEMENT_BYTES[config.dtype], free_gpu_bytes)
    return [
        Group(index, kind, tuple(indices), size, PagePool(pages))
        for index, (kind, indices) in enumerate(members.items())
    ]


def _device_pages(config: KvCacheConfig, block_bytes: int, free_gpu_bytes: int | None) -> int:
    caps = {}
    if config.max_tokens is not None:
        caps["max_tokens"] = blocks_for(config.max_tokens, config.tokens_per_block)
    if config.max_gpu_total_bytes:
        caps["max_gpu_total_bytes"] = config.max_gpu_total_bytes // block_bytes
    if free_gpu_bytes is not None:
        budget = int(free_gpu_bytes * config.free_gpu_memory_fraction)
        caps["free_gpu_memory_fraction"] = budget // block_bytes
    if not caps:
        raise InvalidSetupError(
            "without a GPU there is no free memory to take a share of: "
            "set kv_cache_config.max_tokens or kv_cache_config.max_gpu_total_bytes"
        )
    name = min(caps, key=caps.__getitem__)
    if caps[name] < 1:
        raise InvalidSetupError(
            f"kv_cache_config.{name} leaves no room for one block, which takes {block_bytes} bytes"
        )
    return caps[name]
