"""All that differs between releases of transformers, told apart by what the installed one has.

Its cache was one pool of equal blocks up to 5.17, and has been a pool of sectors since.
"""

from collections import Counter
from collections.abc import Callable
from functools import cache
from inspect import signature
from math import gcd, lcm
from typing import Any

import torch
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.distributed import DistributedHelper
from transformers.generation.continuous_batching.scheduler import FIFOScheduler

from kvconform import protocol
from kvconform.adapters import is_caching
from kvconform.adapters.transformers.model import DTYPE, HEAD_DIM, SLIDING, model_config

_signature = cache(signature)


def _construct(kind: Callable[..., Any], **offered: Any) -> Any:
    """Call `kind` with those of the offered arguments that it takes in this release."""
    taken = _signature(kind).parameters
    return kind(**{name: value for name, value in offered.items() if name in taken})


def _new_cache(setup: protocol.Setup, model: Any, **sizes: int) -> Any:
    batching = _construct(
        ContinuousBatchingConfig,
        **sizes,
        allow_block_sharing=is_caching(setup),
        # These size only the buffers of a forward pass, which is the suite's to run.
        max_batch_tokens=1,
        max_requests_per_batch=1,
        max_blocks_per_request=0,
        max_memory_percent=0.9,
    )
    cpu = torch.device("cpu")
    plane = (torch.Size((1, 1, 1, HEAD_DIM)), DTYPE, cpu)
    return _construct(
        PagedAttentionCache,
        config=model,
        continuous_batching_config=batching,
        device=cpu,
        dtype=DTYPE,
        distributed_helper=DistributedHelper(None, None),
        tp_plan={},
        cached_tensor_meta={layer: [plane, plane] for layer in range(len(setup.layers))},
    )


def new_scheduler(paged_cache: Any) -> Any:
    return _construct(FIFOScheduler, cache=paged_cache, safety_margin=0, max_requests_per_batch=1)


class SectorCache:
    """Full and sliding layers draw sectors from one pool, and cut them into their own blocks.

    So the protocol's page is a sector, and its slot is transformers' own index of a row.
    """

    capabilities = frozenset({protocol.Capability.RESET})

    def __init__(self, setup: protocol.Setup) -> None:
        model = model_config(setup)
        layer_counts = Counter(model.layer_types).values()
        sectors = setup.blocks * len(layer_counts)
        self.cache = _new_cache(
            setup,
            model,
            page_size=setup.tokens_per_block,
            num_sectors=sectors,
            # A block here is one page of every layer. A sector holds whole blocks of either kind.
            num_blocks=-(-sectors * lcm(*layer_counts) // len(setup.layers)),
        )
        self.allocators = list(self.cache.cache_allocators.values())

    def layout(self) -> protocol.Layout:
        pool, rows = self.cache.pool, self.cache.bytes_per_sector // (HEAD_DIM * DTYPE.itemsize)
        return protocol.Layout(
            self.allocators[0].tokens_per_page,
            [protocol.Pool(pool.num_sectors, rows, reserved=pool.num_reserved_sectors)],
            [
                protocol.Group(allocator.layer_indices, ring=layer_type == SLIDING)
                for layer_type, allocator in self.cache.cache_allocators.items()
            ],
            protocol.Traits(reuses_generated=True, retention="unspecified", keeps_preempted=False),
        )

    def planes(self, layer: int) -> Any:
        return self.cache.layer_to_allocator[layer]._kv_token_views[layer]

    def evict(self) -> bool:
        return bool(self.cache.evict_cached_blocks())

    def free_preempted(self, request_id: str) -> None:
        self.cache.free_blocks(request_id, no_cache=True)

    def usage(self) -> protocol.Usage:
        """A sector is free if all its blocks are, and cached if the others are."""
        pool = self.cache.pool
        free, cached = pool.num_free_sectors, 0
        for allocator in self.allocators:
            size, trees = allocator.blocks_per_sector, pool._free_blocks[allocator.index].trees
            free += sum(len(blocks) == size for blocks in trees.values())
            cached += len({block // size for block in allocator.ledger.cached_blocks})
        in_use = {
            block // allocator.blocks_per_sector
            for allocator in self.allocators
            for table in allocator.block_table.values()
            for block in table
        }
        return protocol.Usage(len(in_use), cached, free)

    def cached_pages(self) -> list[protocol.CachedPage]:
        return [
            protocol.CachedPage(group, block * its.block_physical_stride, its.tokens_per_page)
            for group, its in enumerate(self.allocators)
            for block in its.ledger.hash_to_block.values()
        ]


class BlockCache:
    """Layers are split into groups of one size, so that any block fits any group."""

    capabilities = frozenset[protocol.Capability]()

    def __init__(self, setup: protocol.Setup) -> None:
        model = model_config(setup)
        groups = len(setup.layers) // gcd(*Counter(model.layer_types).values())
        self.cache = _new_cache(
            setup, model, block_size=setup.tokens_per_block, num_blocks=setup.blocks * groups
        )
        self.allocators = self.cache.group_cache_managers

    def layout(self) -> protocol.Layout:
        size, blocks = self.cache.block_size, self.cache.num_blocks
        groups: list[list[int]] = [[] for _ in self.allocators]
        for layer, (group, _) in self.cache.layer_index_to_group_indices.items():
            groups[group].append(layer)
        layer_types = self.cache.config.layer_types
        return protocol.Layout(
            size,
            [protocol.Pool(blocks, size, reserved=self.cache.cache_shape[0] // size - blocks)],
            [protocol.Group(layers, ring=layer_types[layers[0]] == SLIDING) for layers in groups],
            protocol.Traits(
                reuses_generated=True,
                retention="unspecified",
                spare_pages=1,
                recomputes_in_place=True,
            ),
        )

    def planes(self, layer: int) -> Any:
        _, index = self.cache.layer_index_to_group_indices[layer]
        return self.cache.key_cache[index], self.cache.value_cache[index]

    def evict(self) -> bool:
        """This cache evicts only while it allocates."""
        return False

    def free_preempted(self, request_id: str) -> None:
        """This cache frees a preempted request's blocks in `finish_request`."""

    def usage(self) -> protocol.Usage:
        blocks = self.cache._block_manager
        tables = (table for a in self.allocators for table in a.block_table.values())
        in_use = {block for table in tables for block in table}
        cached, free = blocks._init_block_ids, blocks._uninit_block_ids
        return protocol.Usage(len(in_use), len(cached), len(free))

    def cached_pages(self) -> list[protocol.CachedPage]:
        blocks, size = self.cache._block_manager, self.cache.block_size
        return [
            protocol.CachedPage(blocks._id_to_block[block].group_id, block * size, size)
            for block in blocks._hash_to_id.values()
        ]


Cache: type[SectorCache | BlockCache] = (
    BlockCache if hasattr(PagedAttentionCache, "allocate_blocks") else SectorCache
)
