"""Where each request's cache is: in a row of one of mlx-lm's batches, or on its own."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.generate import PromptProcessingBatch

from kvconform.adapters.mlx_lm.model import Model, Step

PREFILL_STEP_SIZE = 2048
"""The server's default."""


@dataclass(eq=False)
class Stream:
    """One live request."""

    number: int
    tokens: list[int]
    prompt_length: int
    position: int
    cache: list[Any]
    """The request's own cache, by layer. It is empty while the request is in a batch."""
    is_batchable: bool
    drafts: int = 0


class Batches:
    """Moves rows as `BatchGenerator.next` does, which cannot be told what to run."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._prefilling, self._starting, self._decoding = (self._batch([]) for _ in range(3))

    def cache_of(self, stream: Stream) -> list[Any]:
        if not stream.cache:
            for batch in self._prefilling, self._starting, self._decoding:
                if stream in batch.uids:
                    return list(batch.extract_cache(batch.uids.index(stream)))
        return stream.cache

    def take_out(self, streams: Collection[Stream]) -> None:
        for batch in self._prefilling, self._decoding:
            kept = [row for row, stream in enumerate(batch.uids) if stream not in streams]
            for row in set(range(len(batch))).difference(kept):
                batch.uids[row].cache = batch.extract_cache(row)
            if len(kept) < len(batch):
                batch.filter(kept)

    def arrange(self, running: Collection[Stream]) -> None:
        """mlx-lm steps every row, so one that the suite leaves idle has to leave its batch."""
        self.take_out({*self._prefilling.uids, *self._decoding.uids}.difference(running))
        if joining := [stream for stream in running if stream.is_batchable and stream.cache]:
            self._prefilling.extend(self._batch(joining))
            for stream in joining:
                stream.cache = []
        rows = enumerate(self._prefilling.uids)
        if starting := [row for row, s in rows if s.position >= s.prompt_length - 1]:
            self._starting = self._prefilling.split(starting)

    def run(self, steps: Mapping[Stream, Step]) -> None:
        def tokens(stream: Stream) -> list[int]:
            return [0] * len(steps[stream].span)

        for batch in self._decoding, self._starting, self._prefilling:
            self._model.steps = [steps[stream] for stream in batch.uids]
            batch.prompt([tokens(stream) for stream in batch.uids])
        if len(self._starting):
            self._decoding.extend(self._starting)
            self._starting = self._batch([])
        for stream, step in steps.items():
            if not stream.is_batchable:
                self.run_alone(stream, step)

    def run_alone(self, stream: Stream, step: Step) -> None:
        self._model.steps = [step]
        self._model(mx.zeros((1, len(step.span))), cache=stream.cache)

    def _batch(self, streams: list[Stream]) -> Any:
        unused = [None] * len(streams)
        return PromptProcessingBatch(
            self._model,
            uids=streams[:],
            caches=[stream.cache for stream in streams],
            prefill_step_size=PREFILL_STEP_SIZE,
            samplers=unused[:],
            logits_processors=unused[:],
        )
