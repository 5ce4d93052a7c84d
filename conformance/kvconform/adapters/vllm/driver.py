"""What both drivers share: vLLM's description of a model, its requests, tables and pool."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_group_id, get_request_block_hasher, init_none_hash
from vllm.v1.request import Request

from kvconform import protocol
from kvconform.adapters import is_caching
from kvconform.adapters.vllm import groups, release
from kvconform.adapters.vllm.model import layer_name, max_model_len
from kvconform.adapters.vllm.reports import COUNTERS

init_none_hash(sha256)
SAMPLING = SamplingParams(max_tokens=2**30, ignore_eos=True)


class Driver:
    manager: Any
    """vLLM's `KVCacheManager`."""
    makes_room = False

    def __init__(self, setup: protocol.Setup) -> None:
        self.block = setup.tokens_per_block
        self._lora_name = setup.lora_name
        self.max_model_len = max_model_len(setup)
        self.caching = is_caching(setup)
        retention = setup.options.get("retention", "every_block")
        interval = int(retention) if retention.isdecimal() else 0
        self.retention = None if retention == "every_block" else interval
        self._page_bytes = 0
        if setup.rank_bytes:
            self.cache_config, self._page_bytes = groups.within_budget(setup, self.retention)
        else:
            self.cache_config = groups.with_given_blocks(setup, self.retention)
        indices = {layer_name(index): index for index in range(len(setup.layers))}
        self.members = [
            [indices[name] for name in group.layer_names]
            for group in self.cache_config.kv_cache_groups
        ]
        """The layers of each group."""
        self._kinds = [setup.layers[layers[0]] for layers in self.members]
        self.block_sizes = [groups.block_size(kind, setup) for kind in self._kinds]
        self.requests: dict[str, Any] = {}
        self.slots_ahead = setup.max_drafts
        is_hashed = self.caching or setup.store
        self.hasher = get_request_block_hasher(self.block, sha256) if is_hashed else None

    def translate(self, request: protocol.Request, its_id: str = "") -> Any:
        lora_id, lora = request.scope.lora_id, None
        if lora_id is not None:
            # vLLM's adapter ids begin at 1.
            name = self._lora_name(lora_id)
            lora = LoRARequest(name, lora_id + 1, f"/{name}")
        media = [
            MultiModalFeatureSpec(
                None,
                "image",
                item.digest.hex(),
                PlaceholderRange(item.start, item.stop - item.start),
            )
            for item in request.media
        ]
        return Request(
            its_id or request.id,
            request.tokens,
            SAMPLING,
            None,
            mm_features=media,
            lora_request=lora,
            cache_salt=request.scope.salt,
            block_hasher=self.hasher,
        )

    def copies(self, block_copies: Sequence[Any]) -> list[protocol.Copy]:
        size = self.block
        return [
            protocol.Copy(c.src_block_id * size, c.dst_block_id * size, size) for c in block_copies
        ]

    def layout(self) -> protocol.Layout:
        pages = self.manager.block_pool.num_gpu_blocks - 1
        managers = zip(self._kinds, self.manager.coordinator.single_type_managers, strict=True)
        # Without prefix caching a Mamba group has no blocks of tokens, and so tells no size.
        sizes = [
            manager.block_size if self.caching or layer.kind != "recurrent" else 0
            for layer, manager in managers
        ]
        return protocol.Layout(
            max(sizes) or self.block,
            [protocol.Pool(pages, self.block, reserved=1, page_bytes=self._page_bytes)],
            [
                protocol.Group(layers, tokens_per_block=size)
                for layers, size in zip(self.members, sizes, strict=True)
            ],
            protocol.Traits(
                publishes="reserved",
                reuses_generated=True,
                eviction="lru",
                retention="every_block" if self.retention is None else "prompt_end",
                recovers_async_loads=len(self.members) == 1 or release.FAILS_LOADS_BY_REQUEST,
                # With several groups vLLM refuses, by design, to hear of single failed blocks.
                recovers_sync_loads=len(self.members) == 1,
                # A request keeps the pages of rejected drafts for its next drafts.
                spare_pages=-(-self.slots_ahead // min(self.block, *self.block_sizes)),
                counters=COUNTERS,
                announces_copies=True,
                makes_room=self.makes_room,
            ),
        )

    def table(self, its_id: str, group: int) -> NDArray[np.int64]:
        raise NotImplementedError

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        table = self.table(self.requests[request].request_id, group)
        size = self.block_sizes[group]
        positions = np.arange(start, min(stop, len(table) * size))
        return np.asarray(table[positions // size] * self.block + positions % min(size, self.block))

    def usage(self) -> list[protocol.Usage]:
        blocks = self.manager.block_pool.blocks
        in_use = sum(block.ref_cnt > 0 and not block.is_null for block in blocks)
        cached = sum(block.ref_cnt == 0 and block.block_hash is not None for block in blocks)
        free = self.manager.block_pool.get_num_free_blocks() - cached
        return [protocol.Usage(in_use, cached, free)]

    def cached_pages(self) -> list[protocol.CachedPage]:
        cached = [block for block in self.manager.block_pool.blocks if block.block_hash is not None]
        pages = [(get_group_id(block.block_hash), block.block_id * self.block) for block in cached]
        return [protocol.CachedPage(group, slot, self.block_sizes[group]) for group, slot in pages]

    def probe(
        self, scope: protocol.Scope, tokens: list[int], media: Sequence[protocol.Media]
    ) -> int:
        request = self.translate(protocol.Request("probe", tokens, scope, media))
        # `get_computed_blocks` leaves out the last token, and some releases count its calls.
        found = self.manager.coordinator.find_longest_cache_hit(request.block_hashes, len(tokens))
        return int(found[1])

    def reset(self) -> None:
        self.manager.reset_prefix_cache()

    def close(self) -> None:
        """vLLM's manager holds nothing but Python objects."""
