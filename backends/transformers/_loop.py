"""What the scripts share: transformers' scheduler and cache, in the order of asynchronous batching.

There, batch N+1 is scheduled before batch N is updated. Its input buffers need CUDA, so they alone
are replaced here. The scheduler, the cache and `update_batch` are transformers' own.
"""

from collections import deque
from types import SimpleNamespace
from typing import Any

import transformers
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor
from transformers.generation.continuous_batching.distributed import DistributedHelper
from transformers.generation.continuous_batching.requests import RequestState
from transformers.generation.continuous_batching.scheduler import FIFOScheduler

PAGE = 16
BATCH_TOKENS = 4 * PAGE


class Loop:
    def __init__(self) -> None:
        model = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=1, hidden_size=32)
        batching = transformers.ContinuousBatchingConfig(
            page_size=PAGE, num_blocks=64, max_batch_tokens=BATCH_TOKENS, max_memory_percent=0.9
        )
        self.cache = PagedAttentionCache(model, batching, "cpu", DistributedHelper(None, None))
        self.scheduler = FIFOScheduler(self.cache, None, 8)
        self._in_flight: deque[list[Any]] = deque()

    def add(self, name: str, prompt: list[int]) -> None:
        self.scheduler.add_waiting_request(RequestState(name, prompt))

    def prepare(self) -> None:
        """What `prepare_next_batch` does to the scheduler and the requests."""
        self.scheduler.clear_cancelled_requests()
        batch = self.scheduler.schedule_batch(BATCH_TOKENS, self.cache.max_tokens_read)[0]
        for future in batch:
            future.state.position_offset += future.query_length
        self._in_flight.append(batch)

    def update(self) -> None:
        batch = self._in_flight.popleft()
        outputs = SimpleNamespace(prepare_batch_update=lambda: (batch, [0] * len(batch), None))
        ContinuousBatchProcessor.update_batch(
            SimpleNamespace(
                cache=self.cache,
                scheduler=self.scheduler,
                inputs_and_outputs=outputs,
                use_async_batching=True,
            )
        )


def verdict(shows: bool) -> int:
    """The exit status: 0 while the bug shows."""
    print(f"transformers {transformers.__version__}: the bug {'shows' if shows else 'is gone'}.")
    return int(not shows)
