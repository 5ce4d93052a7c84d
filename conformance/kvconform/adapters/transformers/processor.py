"""transformers' `ContinuousBatchProcessor`, without a model or the buffers of a forward pass."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from transformers.generation.continuous_batching.continuous_api import (
    ContinuousBatchProcessor,
    OutputRouter,
)


class Processor(ContinuousBatchProcessor):  # type: ignore[misc]
    def __init__(self, scheduler: Any) -> None:
        self.cache = scheduler.cache
        self.scheduler = scheduler
        self.output_router = OutputRouter()
        self.use_async_batching = True

    def __del__(self) -> None:
        """Skip the base class's garbage collection, which is there to free GPU memory."""

    def update(self, futures: Sequence[Any], tokens: Sequence[int]) -> None:
        """Runs `update_batch` as if a forward pass had sampled these tokens."""
        self.inputs_and_outputs = SimpleNamespace(
            prepare_batch_update=lambda: (futures, tokens, None), compute_stream=None
        )
        self.update_batch()
