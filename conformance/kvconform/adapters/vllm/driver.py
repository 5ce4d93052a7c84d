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
from kvconform.adapters import layers_by_kind
from kvconform.adapters.vllm import release
from kvconform.adapters.vllm.model import HEAD_SIZE, HEADS, dtype_of, layer_name, max_model_len
from kvconform.adapters.vllm.reports import COUNTERS

init_none_hash(sha256)
SAMPLING = SamplingParams(max_tokens=2**30, ignore_eos=True)


def name_of(its_id: str) -> str:
    """The suite's name for one of vLLM's requests."""
    return its_id.rpartition("#")[0]


def _page(layer: protocol.Layer, setup: protocol.Setup, state_block: int) -> dict[str, Any]:
    """Pages of all kinds have one size, as vLLM's planner would pad them to."""
    block, heads, dtype = setup.tokens_per_block, HEADS // setup.ranks, dtype_of(setup)
    if layer.kind == "recurrent":
        shape = (2 * block * heads * HEAD_SIZE,)
        return {"block_size": state_block, "shapes": (shape,), "dtypes": (dtype,)}
    return {"block_size": block, "num_kv_heads": heads, "head_size": HEAD_SIZE, "dtype": dtype}


class Driver:
    manager: Any
    """vLLM's `KVCacheManager`."""

    def __init__(self, setup: protocol.Setup) -> None:
        self.block = setup.tokens_per_block
        self._lora_name = setup.lora_name
        self.max_model_len = max_model_len(setup)
        self.caching = setup.llm_args["kv_cache_config"].get("enable_block_reuse", True)
        # Without prefix caching, vLLM gives a request one Mamba block for its whole life.
        state_block = self.block if self.caching else self.max_model_len
        self.members = layers_by_kind(setup.layers)
        pages = {layer: _page(layer, setup, state_block) for layer in self.members}
        groups = [
            release.group(list(map(layer_name, indices)), layer, pages[layer], caching=self.caching)
            for layer, indices in self.members.items()
        ]
        self.block_sizes = [page["block_size"] for page in pages.values()]
        retention = setup.options.get("retention", "every_block")
        interval = int(retention) if retention.isdecimal() else 0
        self.retention = None if retention == "every_block" else interval
        # All groups draw on one pool, whose first block is the null block.
        blocks = setup.blocks * len(groups) + 1
        self.cache_config = release.cache_config(blocks, groups, self.retention)
        self.requests: dict[str, Any] = {}
        self._draft_pages = -(-setup.max_drafts // self.block)
        is_hashed = self.caching or setup.store
        self._hasher = get_request_block_hasher(self.block, sha256) if is_hashed else None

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
            block_hasher=self._hasher,
        )

    def copies(self, block_copies: Sequence[Any]) -> list[protocol.Copy]:
        size = self.block
        return [
            protocol.Copy(c.src_block_id * size, c.dst_block_id * size, size) for c in block_copies
        ]

    def layout(self) -> protocol.Layout:
        pool = protocol.Pool(self.manager.block_pool.num_gpu_blocks - 1, self.block, reserved=1)
        managers = zip(self.members, self.manager.coordinator.single_type_managers, strict=True)
        # Without prefix caching a Mamba group has no blocks of tokens, and so tells no size.
        sizes = (m.block_size for kind, m in managers if self.caching or kind.kind != "recurrent")
        return protocol.Layout(
            next(sizes, self.block),
            [pool],
            [protocol.Group(indices) for indices in self.members.values()],
            protocol.Traits(
                publishes="reserved",
                reuses_generated=True,
                eviction="lru",
                retention="every_block" if self.retention is None else "prompt_end",
                recovers_async_loads=len(self.members) == 1 or release.FAILS_LOADS_BY_REQUEST,
                # With several groups vLLM refuses, by design, to hear of single failed blocks.
                recovers_sync_loads=len(self.members) == 1,
                # The pages of rejected drafts stay, for the next.
                spare_pages=self._draft_pages,
                counters=COUNTERS,
                announces_copies=True,
            ),
        )

    def table(self, its_id: str, group: int) -> NDArray[np.int64]:
        raise NotImplementedError

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        table = self.table(self.requests[request].request_id, group)
        size = self.block_sizes[group]
        positions = np.arange(start, min(stop, len(table) * size))
        return np.asarray(table[positions // size] * self.block + positions % self.block)

    def usage(self) -> list[protocol.Usage]:
        blocks = self.manager.block_pool.blocks
        in_use = sum(block.ref_cnt > 0 and not block.is_null for block in blocks)
        cached = sum(block.ref_cnt == 0 and block.block_hash is not None for block in blocks)
        free = self.manager.block_pool.get_num_free_blocks() - cached
        return [protocol.Usage(in_use, cached, free)]

    def cached_pages(self) -> list[protocol.CachedPage]:
        size = self.block
        return [
            protocol.CachedPage(get_group_id(block.block_hash), block.block_id * size, size)
            for block in self.manager.block_pool.blocks
            if block.block_hash is not None
        ]

    def probe(
        self, scope: protocol.Scope, tokens: list[int], media: Sequence[protocol.Media]
    ) -> int:
        request = self.translate(protocol.Request("probe", tokens, scope, media))
        # `get_computed_blocks` leaves out the last token, and has counted its calls as queries.
        found = self.manager.coordinator.find_longest_cache_hit(request.block_hashes, len(tokens))
        return int(found[1])

    def reset(self) -> None:
        self.manager.reset_prefix_cache()

    def close(self) -> None:
        """vLLM's manager holds nothing but Python objects."""
