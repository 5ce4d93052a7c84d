"""A small connector for TensorRT-LLM, which keeps each whole block in a file in `$SHELF`.

Its interface cannot report a failed load, so a block is read and checked when it is looked up.
"""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from tensorrt_llm._torch.pyexecutor.connectors.kv_cache_connector import (
    KvCacheConnectorScheduler,
    KvCacheConnectorWorker,
)


@dataclass
class Plan:
    loads: list[tuple[bytes, int]] = field(default_factory=list)
    """A block's contents, and the page that gets them."""
    saves: list[tuple[Path, int]] = field(default_factory=list)
    """A block's file, and the page that holds it."""


@dataclass
class Tracked:
    identity: str
    """All that the request's KV depends on, besides the tokens and the media."""
    media: list[tuple[int, int, list[int]]]
    found: dict[int, bytes] = field(default_factory=dict)
    """By block, the contents that are yet to be loaded."""
    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)


class Scheduler(KvCacheConnectorScheduler):  # type: ignore[misc]
    def __init__(self, llm_args: Any) -> None:
        super().__init__(llm_args)
        self._block = llm_args.kv_cache_config.tokens_per_block
        self._form = llm_args.model, llm_args.kv_cache_config.dtype, self._block
        self._folder = Path(os.environ["SHELF"])
        self._requests: dict[int, Tracked] = {}

    def get_num_new_matched_tokens(self, request: Any, num_computed: int) -> tuple[int, bool]:
        columns = (
            request.multimodal_positions,
            request.multimodal_lengths,
            request.multimodal_hashes,
        )
        media = list(zip(*(column or () for column in columns), strict=True))
        tracked = Tracked(repr((self._form, request.lora_task_id, request.cache_salt)), media)
        self._requests[request.request_id] = tracked
        tokens = request.get_tokens(0)
        end = num_computed
        with suppress(OSError):
            for block in range(num_computed // self._block, (len(tokens) - 1) // self._block):
                data = self._path(tracked, tokens, block).read_bytes()
                if data[:32] != sha256(data[32:]).digest():
                    break
                tracked.found[block] = data[32:]
                end = (block + 1) * self._block
        return end - num_computed, False

    def update_state_after_alloc(self, request: Any, block_ids: list[int]) -> None:
        """Nothing to do: `build_connector_meta` gets the same pages with the first step."""

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        plan = Plan()
        for data in scheduler_output.new_requests + scheduler_output.cached_requests:
            tracked = self._requests[data.request_id]
            tracked.tokens += data.new_tokens
            tracked.pages += data.new_block_ids
            plan.loads += [(content, tracked.pages[b]) for b, content in tracked.found.items()]
            start = data.computed_position
            if tracked.found:
                start = (max(tracked.found) + 1) * self._block
                tracked.found = {}
            stop = start + data.num_scheduled_tokens
            for block in range(start // self._block, stop // self._block):
                path = self._path(tracked, tracked.tokens, block)
                plan.saves.append((path, tracked.pages[block]))
        return plan

    def request_finished(self, request: Any, cache_block_ids: list[int]) -> bool:
        del self._requests[request.request_id]
        return False

    def _path(self, tracked: Tracked, tokens: list[int], block: int) -> Path:
        end = (block + 1) * self._block
        key = f"{tracked.identity}{tokens[:end]}{[item for item in tracked.media if item[0] < end]}"
        return self._folder / sha256(key.encode()).hexdigest()


class Worker(KvCacheConnectorWorker):  # type: ignore[misc]
    def register_kv_caches(self, kv_cache_tensor: torch.Tensor) -> None:
        self._pages = kv_cache_tensor.flatten(1).view(torch.uint8)

    def start_load_kv(self, stream: Any) -> None:
        for content, page in self._metadata.loads:
            self._pages[page].copy_(torch.frombuffer(bytearray(content), dtype=torch.uint8))

    def wait_for_layer_load(self, layer_idx: int, stream: Any) -> None:
        """All layers were loaded at once."""

    def save_kv_layer(self, layer_idx: int, stream: Any) -> None:
        """All layers are saved at once."""

    def wait_for_save(self, stream: Any) -> None:
        stream.synchronize()
        for path, page in self._metadata.saves:
            content = self._pages[page].cpu().numpy().tobytes()
            draft = path.with_name(uuid4().hex)
            draft.write_bytes(sha256(content).digest() + content)
            draft.replace(path)

    def get_finished(self, finished: list[int], loading: list[int]) -> tuple[list[int], list[int]]:
        return [], []
