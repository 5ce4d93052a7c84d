"""kvref's own calls, for `kvconform bench`."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

import kvref
from kvconform.protocol import Setup


class TimedCache:
    def __init__(self, setup: Setup) -> None:
        self._manager = kvref.KVCacheManager(
            setup.llm_args, [kvref.Layer()], tensors=False, on_notice=lambda notice: None
        )
        self._rows: NDArray[np.int64] | None = None
        """The rows of the live requests. An engine also keeps its batch from step to step."""

    def prefill(self, request: str, tokens: list[int]) -> int:
        hit = self._manager.admit(request, tokens)
        self._manager.computed(self._manager.reserve({request: len(tokens) - hit}))
        return hit

    def decode(self, sampled: Mapping[str, int]) -> None:
        self._manager.append(sampled)
        self._manager.computed(self._manager.reserve(dict.fromkeys(sampled, 1)))

    def prefill_with_slots(self, request: str, tokens: list[int]) -> int:
        hit, self._rows = self._manager.admit(request, tokens), None
        self._run(self._manager.reserve({request: len(tokens) - hit}))
        return hit

    def decode_with_slots(self, sampled: Mapping[str, int]) -> None:
        if self._rows is None:
            self._rows = self._manager.rows(sampled)
        self._run(self._manager.step(self._rows, sampled=list(sampled.values())))

    def release(self, request: str) -> None:
        self._rows = None
        self._manager.release(request)

    def probe(self, tokens: list[int]) -> int:
        return self._manager.probe_prefix_match_length(tokens)

    def _run(self, step: kvref.Step) -> None:
        self._manager.arrays(step)
        self._manager.computed(step)
