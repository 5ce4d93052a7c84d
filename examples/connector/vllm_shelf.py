"""A small connector for vLLM, which keeps each rank's part of a prompt's blocks in files.

A block is read and checked when it is looked up, so a load cannot fail.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)


@dataclass
class Plan(KVConnectorMetadata):  # type: ignore[misc]
    loads: list[tuple[list[bytes], int]] = field(default_factory=list)
    """Each rank's contents, and the page that gets them."""
    saves: list[tuple[str, int]] = field(default_factory=list)
    """A block's name, and the page that holds it."""


@dataclass
class Tracked:
    names: list[str]
    """The name of each whole block of the prompt."""
    found: dict[int, list[bytes]] = field(default_factory=dict)
    """By block, the contents that are yet to be loaded."""
    pages: list[int] = field(default_factory=list)
    saved: int = 0
    """How many leading blocks need no saving any more."""


class Shelf(KVConnectorBase_V1):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._folder = Path(vllm_config.kv_transfer_config.kv_connector_extra_config["path"])
        self._block = vllm_config.cache_config.block_size
        self._ranks = vllm_config.parallel_config.tensor_parallel_size
        model, cache = vllm_config.model_config, vllm_config.cache_config
        self._form = model.model, model.dtype, cache.cache_dtype, self._block, self._ranks
        self._requests: dict[str, Tracked] = {}

    # The scheduler's side

    def get_num_new_matched_tokens(self, request: Any, num_computed: int) -> tuple[int, bool]:
        tracked = Tracked(list(self._names(request)))
        self._requests[request.request_id] = tracked
        first = num_computed // self._block
        # The last token has to be computed.
        names = tracked.names[first : (request.num_tokens - 1) // self._block]
        with suppress(OSError):
            for block, name in enumerate(names, first):
                tracked.found[block] = [self._read(name, rank) for rank in range(self._ranks)]
        if not tracked.found:
            return 0, False
        return (first + len(tracked.found)) * self._block - num_computed, False

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external: int) -> None:
        if not num_external:
            self._requests[request.request_id].found = {}

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        plan = Plan()
        for request_id, new_pages, start in _scheduled(scheduler_output):
            tracked = self._requests[request_id]
            tracked.pages += new_pages
            plan.loads += [(parts, tracked.pages[b]) for b, parts in tracked.found.items()]
            tracked.found = {}
            # Blocks that were hit in vLLM's own cache are saved too, as the store may lack them.
            stop = start + scheduler_output.num_scheduled_tokens[request_id]
            whole = min(stop // self._block, len(tracked.names))
            plan.saves += [
                (tracked.names[b], tracked.pages[b]) for b in range(tracked.saved, whole)
            ]
            tracked.saved = whole
        return plan

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        self._requests.pop(request.request_id, None)
        return False, None

    def _names(self, request: Any) -> Iterator[str]:
        """Yield a name for each whole block of the prompt, from all that its KV depends on."""
        adapter = request.lora_request.lora_name if request.lora_request else None
        name = repr((self._form, adapter, request.cache_salt))
        media = [
            (f.mm_position.offset, f.mm_position.length, f.identifier) for f in request.mm_features
        ]
        for end in range(self._block, request.num_prompt_tokens + 1, self._block):
            tokens = request.prompt_token_ids[end - self._block : end]
            begun = [item for item in media if item[0] < end]
            name = sha256(repr((name, tokens, begun)).encode()).hexdigest()
            yield name

    def _read(self, name: str, rank: int) -> bytes:
        data = (self._folder / f"{name}.{rank}").read_bytes()
        if data[:32] != sha256(data[32:]).digest():
            raise OSError(f"{name}.{rank} is damaged")
        return data[32:]

    # A worker's side

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._layers = list(kv_caches.values())
        self._rank = get_tensor_model_parallel_rank()

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        for parts, page in self._get_connector_metadata().loads:
            data = torch.frombuffer(bytearray(parts[self._rank]), dtype=self._layers[0].dtype)
            for layer, values in zip(self._layers, data.chunk(len(self._layers)), strict=True):
                layer[page] = values.view(layer[page].shape)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """All layers were loaded at once."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """All layers are saved at once."""

    def wait_for_save(self) -> None:
        for name, page in self._get_connector_metadata().saves:
            values = torch.stack([layer[page] for layer in self._layers])
            content = values.flatten().view(torch.uint8).cpu().numpy().tobytes()
            draft = self._folder / uuid4().hex
            draft.write_bytes(sha256(content).digest() + content)
            draft.replace(self._folder / f"{name}.{self._rank}")


def _scheduled(output: Any) -> Iterator[tuple[str, list[int], int]]:
    """For each request of a step: its id, its new pages, and how many of its tokens have KV."""
    for new in output.scheduled_new_reqs:
        yield new.req_id, new.block_ids[0], new.num_computed_tokens
    cached = output.scheduled_cached_reqs
    columns = cached.req_ids, cached.new_block_ids, cached.num_computed_tokens
    for request_id, tables, start in zip(*columns, strict=True):
        yield request_id, tables[0] if tables else [], start
