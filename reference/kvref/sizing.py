"""Sorts a model's layers into groups, and sizes each group's pool from the memory limits."""

from collections.abc import Sequence

from kvref.config import KvCacheConfig
from kvref.disk_copies import PoolWithDiskCopies
from kvref.errors import InvalidSetupError
from kvref.group import Group, blocks_for
from kvref.layers import Kind, Layer
from kvref.pages import Copy, PagePool
from kvref.ranks import Ranks

ELEMENT_BYTES = {"auto": 2, "float16": 2, "bfloat16": 2, "float32": 4, "fp8": 1}


def make_groups(
    config: KvCacheConfig,
    layers: Sequence[Layer],
    free_gpu_bytes: int | None,
    ranks: Ranks,
    copies: list[Copy],
) -> list[Group]:
    """Return a group for each kind of layer and size of its blocks, in the order of the layers.

    Those that are never cached come last, so that the others are the first rows of a block table.
    """
    members: dict[tuple[Kind, int], list[int]] = {}
    for index, layer in sorted(enumerate(layers), key=lambda item: not item[1].kind.is_cached):
        kernel_blocks = _kernel_blocks(layer, config.tokens_per_block)
        members.setdefault((layer.kind, kernel_blocks), []).append(index)

    # A page holds one block for the layers of one group. A block has a page in every group.
    page_bytes = []
    for (kind, _), indices in members.items():
        elements_per_slot = sum(layers[index].elements_per_slot for index in indices)
        slots = kind.slots_per_page(config.tokens_per_block)
        page_bytes.append(elements_per_slot * slots * ELEMENT_BYTES[config.dtype])
    block_bytes = sum(page_bytes)

    blocks_by_tier = [_device_blocks(config, block_bytes, free_gpu_bytes)]
    for name, quota in lower_tiers(config).items():
        blocks = _at_least_one(f"{name}_cache_size", quota // block_bytes, block_bytes)
        blocks_by_tier.append(blocks)
    pages_by_tier = [_share_out(count, page_bytes, config.pool_ratio) for count in blocks_by_tier]

    groups = []
    for index, ((kind, kernel_blocks), indices) in enumerate(members.items()):
        # A rank with more room than another would evict later, and hit where the other misses.
        tier_sizes = [ranks.least(pages[index]) for pages in pages_by_tier]
        pool = _make_pool(index, tier_sizes, copies, config)
        block = config.tokens_per_block
        group = Group(index, kind, tuple(indices), block, pool, page_bytes[index], kernel_blocks)
        groups.append(group)
    return groups


def lower_tiers(config: KvCacheConfig) -> dict[str, int]:
    """Return the quota in bytes of each configured tier below the device, fastest first."""
    quotas = {"host": config.host_cache_size, "disk": config.disk_cache_size}
    return {name: quota for name, quota in quotas.items() if quota}


def _make_pool(
    group: int, tier_sizes: Sequence[int], copies: list[Copy], config: KvCacheConfig
) -> PagePool:
    if config.disk_write_through or config.disk_keep_copy_after_restore:
        return PoolWithDiskCopies(group, tier_sizes, copies, config)
    return PagePool(group, tier_sizes, copies, config.least_offloaded_priority)


def _kernel_blocks(layer: Layer, tokens_per_block: int) -> int:
    """Return how many of the layer's own blocks one of the manager's holds."""
    own = tokens_per_block if layer.tokens_per_block is None else layer.tokens_per_block
    if own < 1 or tokens_per_block % own or (layer.kind.is_recurrent and own != tokens_per_block):
        raise InvalidSetupError(f"{layer} cannot divide blocks of {tokens_per_block} into {own}")
    layer.kind.slots_per_page(own)  # This raises if the kind cannot have such blocks.
    return tokens_per_block // own


def _share_out(blocks: int, page_bytes: list[int], ratios: list[float] | None) -> list[int]:
    """Divide the memory for this many blocks among the groups, and return their numbers of pages.

    `ratios` are shares of the bytes. Without them, every group gets the same number of pages.
    """
    if ratios is None:
        return [blocks] * len(page_bytes)
    if len(ratios) != len(page_bytes):
        raise InvalidSetupError(
            f"kv_cache_config.pool_ratio has {len(ratios)} entries, and needs one for each of "
            f"the model's {len(page_bytes)} kinds of layer"
        )
    memory = blocks * sum(page_bytes)
    pages_by_group = []
    for ratio, bytes_per_page in zip(ratios, page_bytes, strict=True):
        # Rounding first keeps a floating-point result such as 28.999999999999996 from becoming 28.
        pages = int(round(ratio * memory / bytes_per_page, 6))
        pages_by_group.append(_at_least_one("pool_ratio", pages, bytes_per_page))
    return pages_by_group


def _device_blocks(config: KvCacheConfig, block_bytes: int, free_gpu_bytes: int | None) -> int:
    """Return how many blocks the device holds: the fewest that any of the settings allows."""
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
    tightest = min(caps, key=lambda setting: caps[setting])
    return _at_least_one(tightest, caps[tightest], block_bytes)


def _at_least_one(setting: str, pages: int, block_bytes: int) -> int:
    """Return `pages`, or raise an error that blames this setting if there are none."""
    if pages < 1:
        raise InvalidSetupError(
            f"kv_cache_config.{setting} leaves no room for one block of {block_bytes} bytes"
        )
    return pages
