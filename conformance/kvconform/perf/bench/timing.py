"""The operations, and how they are timed."""

import gc
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import islice, product
from math import ceil
from time import perf_counter_ns, thread_time_ns
from typing import NamedTuple, TypeVar

import numpy as np

from kvconform.driver.backend import guarded
from kvconform.driver.config import Subject
from kvconform.perf.bench import serving
from kvconform.perf.bench.caches import full_cache, random_tokens
from kvconform.perf.bench.plan import DECODE_TOKENS, STEPS_PER_TURN, TRACE_BATCH, Plan
from kvconform.protocol import Timed, TimedWithSlots, Timing

T = TypeVar("T")

_PROMPTS_PER_TURN = 5
_CALLS_PER_TURN = 200
_WITH_SLOTS = "_with_slots"
"""The suffix of the operations and methods that also work out slots and block tables."""


class Series(NamedTuple):
    """What one list of samples measures."""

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
        """The implementations that are timed without their adapter."""
        self.hits: dict[Series, int] = {}
        """The shortest hit, or for a trace the sum of all hits. A miss is other work than a hit."""

    @property
    def total_rounds(self) -> int:
        plan = self._plan
        parts = 2 * (len(plan.prompts) + len(plan.batches)) if plan.times_parts else 0
        rounds = (parts + len(plan.whole_requests)) * plan.rounds + bool(plan.trace)
        return len(plan.block_sizes) * rounds

    def rounds(self) -> Iterator[None]:
        """Run the plan, and pause after each round.

        Each pass has caches of its own, since a pool's history changes what an eviction costs.
        """
        plan = self._plan
        for block in plan.block_sizes:
            for suffix in ("", _WITH_SLOTS) if plan.times_parts else ():
                caches = self._full_caches(block, with_slots=bool(suffix))
                for length in plan.prompts:
                    yield from self._prompt_rounds(caches, block, length, suffix)
                for batch in plan.batches:
                    yield from self._decode_rounds(caches, block, batch, suffix)
            caches = self._full_caches(block, with_slots=True)
            for length, batch in plan.whole_requests:
                yield from self._request_rounds(caches, block, length, batch)
            if plan.trace:
                self._serve_trace(self._full_caches(block, with_slots=True), block)
                yield

    def _full_caches(self, block: int, *, with_slots: bool) -> dict[str, Timed]:
        """A full cache for each implementation that can be timed in this way.

        With slots, partial reuse is off: its copies would belong to the time, but a cache without
        tensors cannot make them.
        """
        plan = self._plan
        caches = {
            name: full_cache(
                subject,
                block,
                plan.pool,
                fill_tokens=plan.fill_tokens,
                longest=plan.longest + 1,
                requests=plan.largest_batch,
                copies=not with_slots,
            )
            for name, subject in self._subjects.items()
            if block in plan.sizes_for(subject)
        }
        return {n: c for n, c in caches.items() if not with_slots or isinstance(c, TimedWithSlots)}

    def _request_rounds(
        self, caches: Mapping[str, Timed], block: int, length: int, batch: int
    ) -> Iterator[None]:
        for _ in range(self._plan.rounds):
            count = ceil(_PROMPTS_PER_TURN / batch)
            batches = [self._whole_batch(block, length, batch) for _ in range(count)]
            for (name, cache), calls in product(caches.items(), batches):
                series = Series(name, "request", length, block, batch)
                self._sample(series, cache, serving.make_calls, serving.bound_to(cache, calls))
                self._share_out(series, samples=1, requests=batch)
            yield

    def _whole_batch(self, block: int, length: int, batch: int) -> list[serving.Call]:
        """The prompts differ in length, so that they do not all begin a new block in one step."""
        prompts = [random_tokens(self._random, length + n % block) for n in range(batch)]
        requests = [serving.Request(prompt, self._plan.reply_tokens) for prompt in prompts]
        return list(serving.continuous_batching(requests, batch, self._random))

    def _serve_trace(self, caches: Mapping[str, Timed], block: int) -> None:
        trace = self._plan.trace
        # The last token that a request samples is never computed.
        requests = (
            serving.Request(turn.prompt.tokens(), max(0, turn.output - 1)) for turn in trace
        )
        calls = serving.continuous_batching(requests, TRACE_BATCH, self._random)
        length = sum(turn.prompt.length for turn in trace) // len(trace)
        all_series = [Series(name, "trace", length, block, TRACE_BATCH) for name in caches]
        while turn := list(islice(calls, _CALLS_PER_TURN)):
            for series, cache in zip(all_series, caches.values(), strict=True):
                reused = self._sample(
                    series, cache, serving.make_calls, serving.bound_to(cache, turn)
                )
                self.hits[series] = self.hits.get(series, 0) + reused
        for series in all_series:
            self._share_out(series, samples=len(self.samples[series]), requests=len(trace))

    def _share_out(self, series: Series, samples: int, requests: int) -> None:
        """Replace the last `samples` samples by one: their sum divided by `requests`."""
        for times in self.samples, self.without_stand_in:
            if series in times:
                times[series][-samples:] = [sum(times[series][-samples:]) / requests]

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
            steps = [random_tokens(self._random, len(names)) for _ in range(STEPS_PER_TURN)]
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
