"""The server's own code for one request, which is paused wherever it would run the model.

`ResponseGenerator` looks the request up in the prompt cache, and decides what is cached under which
key. It gets its tokens from `BatchGenerator` or `stream_generate`, which cannot be told what to
run. So both are replaced here by stand-ins that hand control to the adapter.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any

import numpy as np
from greenlet import getcurrent, greenlet
from mlx_lm import server

from kvconform import protocol
from kvconform.adapters.stand_ins import Inert


@dataclass
class Start:
    """What the server has handed over to be computed."""

    cache: list[Any] | None
    tokens: list[int]
    """The prompt's tokens that the cache lacks."""
    is_batched: bool


class _Logprobs:
    def __getitem__(self, token: int) -> Any:
        return np.float32(0)


class _Stops(Inert):
    def advance(self, token: int) -> bool:
        return False


class _Provider(Inert):
    draft_model = None
    cli_args = SimpleNamespace(
        kv_bits=None,
        kv_group_size=None,
        quantized_kv_start=None,
        prompt_cache_bytes=None,
        decode_concurrency=1,
        prompt_concurrency=1,
        prefill_step_size=1,
    )

    def __init__(self, model: Any, model_key: int | None, *, is_batchable: bool) -> None:
        self.model, self.model_key, self.is_batchable = model, model_key, is_batchable

    def load(self, *names: object) -> tuple[Any, Any]:
        return self.model, Inert()


class _Arguments(Inert):
    seed = None
    top_logprobs = 0


class Serving(server.ResponseGenerator):  # type: ignore[misc]
    """A `ResponseGenerator` that serves one request, in a greenlet instead of a thread."""

    def __init__(
        self, request: protocol.Request, model: Any, prompt_cache: Any, *, has_drafts: bool
    ) -> None:
        self.model_provider = _Provider(model, request.scope.lora_id, is_batchable=not has_drafts)
        self.prompt_cache = prompt_cache
        self._request = request
        self._is_distributed = self._stop = False
        self._time_budget = [None]
        self._answers: SimpleQueue[Any] = SimpleQueue()
        parts = [{"type": "image_url", "image_url": {"url": ""}} for _ in request.media]
        chat = SimpleNamespace(messages=[{"role": "user", "content": parts}])
        self._arrivals = [(self._answers, chat, _Arguments())]
        self._context: Any = None
        self._loop = greenlet(self._generate)

    def start(self) -> Start:
        start: Start = self._go_on()
        return start

    def end_segment(self, cache: list[Any], tokens: list[int]) -> None:
        """A batch has computed these tokens: all of the prompt but its last."""
        self._go_on(_progress(end_of_segment=True), [], (cache, tokens))

    def cancel(self) -> None:
        """The client of a batched request has left."""
        self._context.stop()
        self._go_on(_progress(end_of_segment=False), [], None)

    def finish_in_batch(self, cache: list[Any], tokens: list[int]) -> None:
        last = _token(tokens[-1], "length", uid=0, all_tokens=tokens, prompt_cache=cache)
        self._go_on([], [last], None)

    def finish_alone(self, reply: Sequence[int]) -> None:
        self._go_on([*(_token(token, None) for token in reply[:-1]), _token(reply[-1], "length")])

    def close(self) -> None:
        self._loop.throw()

    def _go_on(self, *values: object) -> Any:
        """Run the server's code until it next waits. Raise any error that it sent the client."""
        result = self._loop.switch(*values)
        while not self._answers.empty():
            answer = self._answers.get()
            if isinstance(answer, Exception):
                raise answer
            if isinstance(answer, server.GenerationContext):
                self._context = answer
        return result

    def _next_request(self, timeout: float | None = None) -> Any:
        if self._arrivals:
            return self._arrivals.pop()
        if timeout is not None:  # The server would block here, as it has no work left.
            _wait()
        return None

    def _tokenize(self, tokenizer: object, request: object, args: object) -> tuple[Any, ...]:
        tokens = list(self._request.tokens)
        return tokens, [tokens[:]], ["assistant"], "normal", _vision(self._request)

    def _make_state_machine(self, *arguments: object) -> tuple[Any, Any]:
        return _Stops(), None

    def _log_cache_stats(self) -> None:
        """The adapter logs no statistics."""


class _BatchGenerator(Inert):
    def __init__(self, model: Any, **settings: object) -> None:
        self._start: Start | None = None
        self._extracted: object = None

    def insert_segments(
        self, segments: list[list[list[int]]], caches: list[Any], **details: object
    ) -> list[int]:
        tokens = [token for segment in segments[0] for token in segment]
        self._start = Start(caches[0], tokens, is_batched=True)
        return [0]

    def next(self) -> tuple[list[Any], list[Any]]:
        of_prompts, of_replies, self._extracted = _wait(self._start)
        return of_prompts, of_replies

    def extract_cache(self, uids: list[int]) -> dict[int, object]:
        return dict.fromkeys(uids, self._extracted)


def _stream_generate(prompt: list[int], prompt_cache: list[Any], **rest: object) -> Iterator[Any]:
    yield from _wait(Start(prompt_cache, prompt, is_batched=False))


def _wait(value: object = None) -> Any:
    adapter = getcurrent().parent
    assert adapter is not None
    return adapter.switch(value)


def _progress(*, end_of_segment: bool) -> list[Any]:
    return [SimpleNamespace(uid=0, progress=0, end_of_segment=end_of_segment, end_of_prompt=False)]


def _token(token: int, finish_reason: str | None, **more: object) -> Any:
    logprobs = _Logprobs()
    return SimpleNamespace(
        token=token, text="", logprobs=logprobs, finish_reason=finish_reason, **more
    )


def _vision(request: protocol.Request) -> Any:
    """Return the media's cache key. Each image is keyed alone, as chat templates separate them."""
    if not request.media:
        return None
    key = list(request.tokens)
    for item in request.media:
        patches = [0] * len(key[item.start : item.stop])
        vision = server._make_vision(patches, urls=[repr(item.digest)], pixel_values=[], token_id=0)
        key[item.start : item.stop] = vision.cache_key
    return SimpleNamespace(cache_key=key, starts=[], pixel_values=[])


server.BatchGenerator = _BatchGenerator
server.stream_generate = _stream_generate
server._make_sampler = server._make_logits_processors = Inert()
