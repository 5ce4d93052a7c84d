"""The caches that are measured: full attention, with a pool that is full."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partialmethod
from typing import cast

import numpy as np

from kvconform.driver.backend import guarded
from kvconform.driver.config import Subject
from kvconform.driver.driver import MOST_IDLE_STEPS
from kvconform.driver.errors import Violation
from kvconform.driver.validation import require_methods
from kvconform.protocol import (
    Admission,
    Capability,
    Layer,
    Probing,
    Request,
    Scope,
    Setup,
    Timed,
    Timing,
)

_VOCABULARY = 128_000


def random_tokens(random: np.random.Generator, count: int) -> list[int]:
    return list(random.integers(_VOCABULARY, size=count).tolist())


def full_cache(
    subject: Subject,
    block: int,
    pool: int,
    *,
    fill_tokens: int,
    longest: int,
    requests: int,
    copies: bool = True,
) -> Timed:
    """Create a cache of `pool` tokens and fill it, so that every allocation evicts.

    It is filled with distinct prompts of `fill_tokens`. Without `copies` it is asked to reuse only
    whole blocks, so that no step needs a copy.
    """
    config = {"tokens_per_block": block, "max_tokens": pool}
    if not copies and Capability.ENABLE_PARTIAL_REUSE in subject.declaration.capabilities:
        config["enable_partial_reuse"] = False
    llm_args = {"max_seq_len": longest, "max_batch_size": requests, "kv_cache_config": config}
    setup = Setup(llm_args, [Layer()], subject.options, books_only=True)
    cache: Timed
    if isinstance(subject.implementation, Timing):
        cache = guarded("create_timed", subject.implementation.create_timed, setup)
    else:
        cache = ThroughAdapter(subject, setup)
    random = np.random.default_rng(0)
    for _ in range(pool // fill_tokens):
        guarded("prefill", cache.prefill, "filler", random_tokens(random, fill_tokens))
        guarded("release", cache.release, "filler")
    return cache


class ThroughAdapter:
    """Times any implementation, together with its adapter."""

    def __init__(self, subject: Subject, setup: Setup) -> None:
        self._manager = guarded("create", subject.implementation.create, setup)
        self._can_probe = Capability.PROBE in subject.declaration.capabilities
        used = {Capability.PROBE} if self._can_probe else ()
        require_methods(self._manager, replace(subject.declaration, capabilities=used))

    def prefill(self, request: str, tokens: list[int], *, slots: bool = False) -> int:
        length, answer = len(tokens), self._manager.admit(Request(request, tokens))
        if answer is Admission.REFUSED:
            raise Violation("PAGE-2", f"a prompt of {length} tokens is refused, although it fits")
        hit = answer if isinstance(answer, int) else 0
        first = span = self._step({request: length - hit}, slots)
        while (stop := span[request].stop) < length:
            span = self._step({request: length - stop}, slots)
        return first[request].start

    def decode(self, sampled: Mapping[str, int], *, slots: bool = False) -> None:
        self._manager.append(sampled)
        wanted = dict.fromkeys(sampled, 1)
        while len(granted := self._step(wanted, slots)) < len(wanted):
            wanted = {request: 1 for request in wanted if request not in granted}

    prefill_with_slots = partialmethod(prefill, slots=True)
    decode_with_slots = partialmethod(decode, slots=True)

    def release(self, request: str) -> None:
        self._manager.release(request, "finished")

    def probe(self, tokens: list[int]) -> int | None:
        return cast(Probing, self._manager).probe(Scope(), tokens, ()) if self._can_probe else None

    def _step(self, wanted: dict[str, int], slots: bool) -> Mapping[str, range]:
        for _ in range(MOST_IDLE_STEPS):
            granted = self._manager.reserve(wanted).granted
            for request, span in granted.items() if slots else ():
                # The protocol has no tables: the slots of every position stand for both.
                self._manager.slots(request, 0, 0, span.stop)
            self._manager.computed(granted)
            if granted:
                return granted
        raise Violation("PAGE-2", "nothing is granted, although the pool has room")
