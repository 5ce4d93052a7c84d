"""Computes the steps of each request that the server's own code has started."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, pairwise

import numpy as np
from mlx_lm.models.cache import LRUPromptCache, make_prompt_cache, trim_prompt_cache
from numpy.typing import NDArray

from kvconform import protocol
from kvconform.adapters import layers_by_kind
from kvconform.adapters.mlx_lm.batches import PREFILL_STEP_SIZE, Batches, Stream
from kvconform.adapters.mlx_lm.model import Bits, Model, Step, held
from kvconform.adapters.mlx_lm.serving import Serving

_LONGEST = _MOST_REQUESTS = 2**28
"""mlx-lm has no slots, so the adapter makes them up: `number * _LONGEST + position`."""
_END_OF_SEQUENCE = -1
_TRAITS = protocol.Traits(
    publishes="finished",
    reuses_generated=True,
    retention="unspecified",
    has_pages=False,
)


class PromptCacheDriver:
    def __init__(self, setup: protocol.Setup) -> None:
        self._setup, self._model = setup, Model(setup.layers)
        by_kind = layers_by_kind(replace(layer, keys_only=False) for layer in setup.layers)
        self._groups = [protocol.Group(layers) for layers in by_kind.values()]
        self._prompt_cache = LRUPromptCache(max_size=setup.blocks * len(self._groups))
        self._batches, self._numbers = Batches(self._model), count()
        self._live: dict[str, Stream] = {}
        self._servings: dict[Stream, Serving] = {}
        self._by_number: dict[int, Stream] = {}
        self._steps: dict[Stream, Step] = {}
        self._has_run = True

    def layout(self) -> protocol.Layout:
        pool = protocol.Pool(self._prompt_cache.max_size, 1, reserved=_MOST_REQUESTS * _LONGEST)
        return protocol.Layout(self._setup.tokens_per_block, [pool], self._groups, _TRAITS)

    def admit(self, request: protocol.Request) -> int:
        has_drafts = bool(self._setup.max_drafts)
        serving = Serving(request, self._model, self._prompt_cache, has_drafts=has_drafts)
        start = serving.start()
        stream = Stream(
            next(self._numbers),
            request.tokens,
            prompt_length=len(request.tokens),
            position=len(request.tokens) - len(start.tokens),
            cache=start.cache or make_prompt_cache(self._model),
            is_batchable=start.is_batched,
        )
        self._servings[stream] = serving
        self._live[request.id] = self._by_number[stream.number] = stream
        return stream.position

    def append(self, sampled: Mapping[str, int]) -> None:
        for name, token in sampled.items():
            self._live[name].tokens.append(token)

    def propose(self, request: str, drafts: Sequence[int]) -> None:
        self._live[request].tokens += drafts
        self._live[request].drafts = len(drafts)

    def accept(self, request: str, count: int) -> None:
        stream = self._live[request]
        del stream.tokens[len(stream.tokens) - stream.drafts + count :]
        if (rejected := stream.position - len(stream.tokens)) > 0:
            trim_prompt_cache(stream.cache, rejected)
            stream.position -= rejected
        stream.drafts = 0

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        granted = {}
        for name, tokens in wanted.items():
            start, last = self._live[name].position, self._live[name].prompt_length - 1
            stop = start + min(tokens, PREFILL_STEP_SIZE)
            # A prompt's last token has a step of its own.
            granted[name] = range(start, min(stop, last) if start < last else stop)
        self._steps = {self._live[name]: Step(span) for name, span in granted.items()}
        self._batches.arrange(self._steps)
        self._has_run = False
        return protocol.Reservation(granted)

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        return self._live[request].number * _LONGEST + np.arange(start, stop)

    def write(self, layer: int, plane: int, slots: NDArray[np.int64], bits: Bits) -> None:
        for stream, part in self._by_stream(slots):
            step = self._steps[stream]
            written = step.written[layer, plane] = np.zeros(len(step.span), np.uint64)
            written[slots[part] % _LONGEST - step.span.start] = bits[part]

    def read(self, layer: int, plane: int, slots: NDArray[np.int64]) -> Bits:
        # The model runs once for all layers, and the suite writes all of them before it reads.
        if any(step.written for step in self._steps.values()):
            self._run()
        found = np.zeros(len(slots), np.uint64)
        for stream, part in self._by_stream(slots):
            step, first = self._steps.get(stream), slots[part.start] % _LONGEST
            if step and (layer, plane) in step.attended:
                bits = step.attended[layer, plane]
            else:
                bits = held(self._batches.cache_of(stream)[layer], plane, first)
            found[part][: len(bits)] = bits[: part.stop - part.start]
        return found

    def computed(self, granted: Mapping[str, range]) -> None:
        self._run()
        for stream, step in self._steps.items():
            stream.position = step.span.stop
            if stream.is_batchable and stream.position == stream.prompt_length - 1:
                self._servings[stream].end_segment(
                    self._batches.cache_of(stream), stream.tokens[:-1]
                )
        self._steps = {}

    def release(self, request: str, reason: protocol.Reason) -> None:
        stream = self._live[request]
        if stream.drafts:
            self.accept(request, 0)
        self._batches.take_out([stream])
        serving = self._servings.pop(stream)
        has_replied = stream.position >= stream.prompt_length
        if stream.is_batchable and has_replied and reason == "finished":
            serving.finish_in_batch(stream.cache, self._yielded(stream))
        elif stream.is_batchable:
            serving.cancel()
        elif has_replied:
            # Outside a batch, the server notices that a client has left only at its next token.
            serving.finish_alone(self._yielded(stream)[stream.prompt_length :])
        serving.close()
        del self._live[request], self._by_number[stream.number]

    def reset(self) -> None:
        self._prompt_cache.trim_to(n_sequences=0)

    def usage(self) -> list[protocol.Usage]:
        entries = len(self._prompt_cache)
        return [protocol.Usage(0, entries, self._prompt_cache.max_size - entries)]

    def close(self) -> None:
        self._batches.arrange([])
        for serving in self._servings.values():
            serving.close()

    def _run(self) -> None:
        if not self._has_run:
            self._has_run = True
            self._batches.run(self._steps)

    def _yielded(self, stream: Stream) -> list[int]:
        """Return the prompt and the tokens yielded so far. If none was, compute one to end with.

        Only with a draft model is a token yielded before it has been computed.
        """
        yielded = stream.tokens if self._setup.max_drafts else stream.tokens[: stream.position]
        if len(yielded) > stream.prompt_length:
            return yielded
        self._batches.run_alone(stream, Step(range(stream.position, stream.position + 1)))
        return [*yielded, _END_OF_SEQUENCE]

    def _by_stream(self, slots: NDArray[np.int64]) -> Iterator[tuple[Stream, slice]]:
        """The suite names each request's slots together, and in order."""
        numbers = slots // _LONGEST
        starts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
        for start, stop in pairwise([*starts, len(slots)]):
            yield self._by_number[numbers[start]], slice(start, stop)
