"""What the scripts share: transformers' batch processor, called in the order that they choose.

Asynchronous batching prepares batch N+1 before it updates batch N. Its input buffers need CUDA, so
they and the model are replaced here. The scheduler and the cache are transformers' own.
"""

from collections import deque
from inspect import signature
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.continuous_api import (
    ContinuousBatchProcessor,
    OutputRouter,
)
from transformers.generation.continuous_batching.distributed import DistributedHelper
from transformers.generation.continuous_batching.offloading_manager import OffloadingManager
from transformers.generation.continuous_batching.requests import TMP_TOKEN_ID, RequestState
from transformers.generation.continuous_batching.scheduler import FIFOScheduler

PAGE = 16
BATCH_TOKENS = 4 * PAGE
CACHE_TOKENS = 64 * PAGE


class _Buffers:
    """Stands in for the input buffers, and only advances the requests as they do."""

    compute_stream = None

    def __init__(self) -> None:
        self._in_flight: deque[list[Any]] = deque()

    def prepare_batch_tensors(self, requests_in_batch: list[Any], **_: Any) -> None:
        for future in requests_in_batch:
            future.state.position_offset += future.query_length
            if future.has_new_token:
                future.state.tokens_to_process = [TMP_TOKEN_ID]
        self._in_flight.append(requests_in_batch)

    def prepare_batch_update(self) -> tuple[list[Any], list[int], None]:
        batch = self._in_flight.popleft()
        return batch, [0] * len(batch), None


def _new_cache(ranks: Any) -> Any:
    model = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=1, hidden_size=32)
    batching = transformers.ContinuousBatchingConfig(
        page_size=PAGE,
        num_blocks=CACHE_TOKENS // PAGE,
        max_batch_tokens=BATCH_TOKENS,
        max_memory_percent=0.9,
    )
    cpu = torch.device("cpu")
    if "distributed_helper" in signature(PagedAttentionCache).parameters:
        return PagedAttentionCache(model, batching, cpu, ranks)
    plane = ((1, 1, 1, model.head_dim), torch.float16, cpu)
    return PagedAttentionCache(model, batching, cpu, {0: [plane, plane]})


class Loop(ContinuousBatchProcessor):  # type: ignore[misc]
    def __init__(self) -> None:
        ranks = DistributedHelper(None, None)
        self.cache = _new_cache(ranks)
        self.scheduler = FIFOScheduler(self.cache, None, 8)
        self.offloading_manager = OffloadingManager(self.cache, self.scheduler, 0, 0.8, None, ranks)
        self.output_router = OutputRouter()
        self.inputs_and_outputs = _Buffers()
        self.model_runner = SimpleNamespace(maybe_pad_inputs=lambda *n: n[:2], pad_inputs=False)
        self.logit_processor = None
        self.max_batch_tokens = BATCH_TOKENS
        self.use_async_batching = True

    def __del__(self) -> None:
        """There is no GPU memory to free."""

    def _update_tp_group_state(self) -> bool:
        """Requests come from `add`, not from a queue, and nobody stops the loop."""
        return False

    def add(self, name: str, prompt: list[int], max_new_tokens: int = 20) -> Any:
        state = RequestState(name, prompt, max_new_tokens=max_new_tokens)
        self.scheduler.add_waiting_request(state)
        return state


def verdict(shows: bool) -> int:
    """The exit status: 0 while the bug shows."""
    print(f"transformers {transformers.__version__}: the bug {'shows' if shows else 'is gone'}.")
    return int(not shows)
