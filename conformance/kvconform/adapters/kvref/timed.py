"""kvref's own calls, for `kvconform bench`."""

from collections.abc import Mapping

import kvref
from kvconform.protocol import Setup


class TimedCache:
    def __init__(self, setup: Setup) -> None:
        self._manager = kvref.KVCacheManager(
            setup.llm_args, [kvref.Layer()], tensors=False, on_notice=lambda notice: None
        )

    def prefill(self, request: str, tokens: list[int]) -> int:
        hit = self._manager.admit(request, tokens)
        self._manager.computed(self._manager.reserve({request: len(tokens) - hit}))
        return hit

    def decode(self, sampled: Mapping[str, int]) -> None:
        self._manager.append(sampled)
        self._manager.computed(self._manager.reserve(dict.fromkeys(sampled, 1)))

    def release(self, request: str) -> None:
        self._manager.release(request)

    def probe(self, tokens: list[int]) -> int:
        return self._manager.probe_prefix_match_length(tokens)
