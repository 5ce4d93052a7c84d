"""The operations, and how they are timed."""

import gc
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from time import perf_counter_ns, thread_time_ns
from typing import NamedTuple, TypeVar

import numpy as np

from kvconform.driver.backend import guarded
from kvconform.driver.config import MOST_BLOCKS, Subject
from kvconform.driver.errors import NoVerdict
from kvconform.perf.bench.caches import full_cache, random_tokens
from kvconform.protocol import Timed, TimedWithSlots, Timing

T = TypeVar("T")

DECODE_TOKENS = 512
_PROMPTS_PER_TURN = 5
_STEPS_PER_TURN = 16
_WITH_SLOTS = "_with_slots"
"""Ends the name of an operation, and that of its method."""


@dataclass(frozen=True)
class Plan:
    block_sizes: Sequence[int]
    prompts: Sequence[int]
    batches: Sequence[int]
    """How many requests decode together."""
    pool: int
    fill_tokens: int
    """The length of the prompts that fill the pool before anything is measured."""
    rounds: int
    is_cpu_time: bool
    """Whether the clock counts only while this thread runs, and not while it is preempted."""

    @property
    def longest_decode(self) -> int:
        return DECODE_TOKENS + max(self.block_sizes) + self.rounds * _STEPS_PER_TURN

    def sizes_for(self, subject: Subject) -> list[int]:
        taken = subject.declaration.block_sizes or self.block_sizes
        return [block for block in self.block_sizes if block in taken]

    def check(self, subjects: Mapping[str, Subject]) -> None:
        decoding = max(self.batches) * (self.longest_decode + 2 * max(self.block_sizes))
        least = max(decoding, 2 * max(self.prompts), 2 * self.fill_tokens)
        if self.pool < least:
            raise NoVerdict(f"these operations need --capacity={least} or more")
        if self.pool > MOST_BLOCKS * min(self.block_sizes):
            raise NoVerdict(f"--capacity is more than the limit of {MOST_BLOCKS:,} blocks")
        for name, subject in subjects.items():
            if not self.sizes_for(subject):
                taken = sorted(subject.declaration.block_sizes or ())
                raise NoVerdict(f"{name} takes only blocks of {taken}. Pass --tokens-per-block.")


class Series(NamedTuple):
    """What a list of samples is of."""

    impl: str
    operation: str
    tokens: int
    tokens_per_block: int
    requests: int = 1


class Stopwatch:
    """Takes samples, in microseconds. In each round every implementation has a short turn with the
    same inputs, so that a machine which slows down does so for all."""

    def __init__(self, subjects: Mapping[str, Subject], plan: Plan) -> None:
        plan.check(subjects)
        self._subjects, self._plan = subjects, plan
        self._clock = thread_time_ns if plan.is_cpu_time else perf_counter_ns
        self._random = np.random.default_rng(1)
        self.samples: dict[Series, list[float]] = defaultdict(list)
        self.without_stand_in: dict[Series, list[float]] = defaultdict(list)
        """The same samples less the time in stand-ins for GPU kernels, for caches that have any."""
        self.floor: dict[int, list[float]] = defaultdict(list)
        """By the length of a prompt, the time that it takes just to make an array of it."""
        self.direct = {name for name, s in subjects.items() if isinstance(s.implementation, Timing)}
        """Those whose time is their backend's alone, without an adapter's."""
        self.hits: dict[Series, int] = {}
        """The shortest hit seen. A cache that misses has done other work than one that hits."""

    @property
    def total_rounds(self) -> int:
        plan = self._plan
        return 2 * len(plan.block_sizes) * (len(plan.prompts) + len(plan.batches)) * plan.rounds

    def rounds(self) -> Iterator[None]:
        """Run the plan, and pause after each round."""
        plan = self._plan
        longest = max(*plan.prompts, plan.longest_decode, plan.fill_tokens) + 1
        limits = {
            "fill_tokens": plan.fill_tokens,
            "longest": longest,
            "requests": max(plan.batches),
        }
        # Each pass has caches of its own, since a pool's history changes what an eviction costs.
        for block, suffix in product(plan.block_sizes, ("", _WITH_SLOTS)):
            # A row with slots includes the step's copies, and there are no tensors to copy.
            caches = {
                name: full_cache(s, block, plan.pool, **limits, copies=not suffix)
                for name, s in self._subjects.items()
                if block in plan.sizes_for(s)
            }
            able = {n: c for n, c in caches.items() if not suffix or isinstance(c, TimedWithSlots)}
            for length in plan.prompts:
                yield from self._prompt_rounds(able, block, length, suffix)
            for batch in plan.batches:
                yield from self._decode_rounds(able, block, batch, suffix)

    def _prompt_rounds(
        self, caches: Mapping[str, Timed], block: int, length: int, suffix: str
    ) -> Iterator[None]:
        for _ in range(self._plan.rounds):
            prompts = [random_tokens(self._random, length) for _ in range(_PROMPTS_PER_TURN)]
            for prompt in prompts:
                _, microseconds = _timed(self._clock, array("I").fromlist, prompt.copy())
                self.floor[length].append(microseconds)
            for name, cache in caches.items():
                cold = Series(name, f"cold{suffix}", length, block)
                for prompt in prompts:
                    self._prompt(cache, cold, prompt, suffix)
            yield

    def _prompt(self, cache: Timed, cold: Series, prompt: list[int], suffix: str) -> None:
        prefill = getattr(cache, f"prefill{suffix}")
        probe, cached = cold._replace(operation="probe"), cold._replace(operation=f"cached{suffix}")
        self._sample(cold, cache, prefill, "cold", prompt.copy())
        if suffix:
            guarded("release", cache.release, "cold")
        else:
            self._sample(cold._replace(operation="release"), cache, cache.release, "cold")
            if self._sample(probe, cache, cache.probe, prompt.copy()) is None:
                del self.samples[probe]
        hit = self._sample(cached, cache, prefill, "cached", prompt.copy())
        self.hits[cached] = min(hit, self.hits.get(cached, hit))
        guarded("release", cache.release, "cached")

    def _decode_rounds(
        self, caches: Mapping[str, Timed], block: int, batch: int, suffix: str
    ) -> Iterator[None]:
        """The requests differ in length, so that they do not all begin a new block in one step."""
        names = [f"decode-{index}" for index in range(batch)]
        for index, request in enumerate(names):
            prompt = random_tokens(self._random, DECODE_TOKENS + index % block)
            for cache in caches.values():
                guarded("prefill", getattr(cache, f"prefill{suffix}"), request, prompt.copy())
        for _ in range(self._plan.rounds):
            steps = [random_tokens(self._random, len(names)) for _ in range(_STEPS_PER_TURN)]
            for name, cache in caches.items():
                series = Series(name, f"decode{suffix}", DECODE_TOKENS, block, batch)
                decode = getattr(cache, series.operation)
                for tokens in steps:
                    self._sample(series, cache, decode, dict(zip(names, tokens, strict=True)))
            yield
        # A cache may put off work on a reply until its request ends.
        for name, cache in caches.items():
            series = Series(name, f"release_after_decode{suffix}", DECODE_TOKENS, block, batch)
            for request in names:
                self._sample(series, cache, cache.release, request)

    def _sample(
        self, series: Series, cache: Timed, call: Callable[..., T], *arguments: object
    ) -> T:
        what = f"{series.impl}'s {series.operation}"
        before = _stand_in_microseconds(cache)
        answer, microseconds = guarded(what, lambda: _timed(self._clock, call, *arguments))
        self.samples[series].append(microseconds)
        if hasattr(cache, "stand_in_nanoseconds"):
            in_stand_ins = _stand_in_microseconds(cache) - before
            self.without_stand_in[series].append(microseconds - in_stand_ins)
        return answer


def _stand_in_microseconds(cache: Timed) -> float:
    nanoseconds: int = getattr(cache, "stand_in_nanoseconds", 0)
    return nanoseconds / 1000


def _timed(clock: Callable[[], int], call: Callable[..., T], *arguments: object) -> tuple[T, float]:
    gc.disable()  # A collection would charge one cache for the objects of all.
    try:
        start = clock()
        answer = call(*arguments)
        return answer, (clock() - start) / 1000
    finally:
        gc.enable()
