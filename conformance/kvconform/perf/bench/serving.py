"""Whole requests as the calls that serve them. They are made ready before the clock starts."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kvconform.perf.bench.caches import random_tokens


class Request(NamedTuple):
    prompt: list[int]
    reply: int
    """How many decode steps it takes."""


class Call(NamedTuple):
    method: str
    """The name of a method of `TimedWithSlots`."""
    arguments: tuple[Any, ...]


def continuous_batching(
    requests: Iterable[Request], batch: int, random: np.random.Generator
) -> Iterator[Call]:
    """At most `batch` requests decode together. As soon as one ends, the next is admitted."""
    steps_left: dict[str, int] = {}
    for number, request in enumerate(requests):
        name = f"request-{number}"
        yield Call("prefill_with_slots", (name, request.prompt))
        steps_left[name] = request.reply
        if len(steps_left) == batch:
            yield from _until_one_ends(steps_left, random)
    while steps_left:
        yield from _until_one_ends(steps_left, random)


def _until_one_ends(steps_left: dict[str, int], random: np.random.Generator) -> Iterator[Call]:
    steps = min(steps_left.values())
    for _ in range(steps):
        tokens = random_tokens(random, len(steps_left))
        yield Call("decode_with_slots", (dict(zip(steps_left, tokens, strict=True)),))
    for name in list(steps_left):
        steps_left[name] -= steps
        if not steps_left[name]:
            del steps_left[name]
            yield Call("release", (name,))


def bound_to(cache: object, calls: Sequence[Call]) -> list[tuple[Any, tuple[Any, ...]]]:
    """Each call gets a prompt of its own, which the cache may keep and add to."""
    return [
        (getattr(cache, method), tuple(x.copy() if isinstance(x, list) else x for x in arguments))
        for method, arguments in calls
    ]


def make_calls(calls: Sequence[tuple[Any, tuple[Any, ...]]]) -> int:
    """Returns the tokens that were reused. What a release returns is destroyed here too."""
    reused = 0
    for method, arguments in calls:
        answer = method(*arguments)
        if isinstance(answer, int):
            reused += answer
    return reused
