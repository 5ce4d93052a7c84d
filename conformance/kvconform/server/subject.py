"""What calibration has found out about a server."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from kvconform.canary.families import Family
from kvconform.server.client import Api, Endpoint

Feature = Literal[
    "completions",
    "chat",
    "streams",
    "aborts",
    "choices",
    "cached_tokens",
    "reuse",
    "cache_salt",
    "lora",
]
Fields = Mapping[str, Any]

_SPARE_TOKENS = 16
"""Servers keep the last few tokens of their context for themselves."""


@dataclass(frozen=True)
class HitRule:
    """How the server rounds a shared prefix down to a hit."""

    granularity: int
    recomputed_blocks: int

    def hit_for(self, shared: int) -> int:
        return max(0, shared // self.granularity - self.recomputed_blocks) * self.granularity


@dataclass(frozen=True)
class Server:
    endpoint: Endpoint
    family: Family
    version: str
    features: frozenset[Feature]
    models: Mapping[int, Fields]
    """The fields of a request that select each adapter. Adapter 0 is the base model."""
    context: int
    pool: int
    patience: float
    """How many seconds the server may go without sending a token or ending a request."""
    stream_fields: Fields = field(default_factory=dict)
    judges_hits: bool = True
    hit_rule: HitRule | None = None
    warnings: tuple[str, ...] = ()

    @property
    def api(self) -> Api:
        """The API for a request that names none."""
        return "completions" if "completions" in self.features else "chat"

    @property
    def longest(self) -> int:
        """The most tokens that the suite puts in a prompt and its reply."""
        return self.context - _SPARE_TOKENS

    @property
    def traits(self) -> dict[str, int]:
        """The figures that a baseline records, so that a later run cannot quietly require less."""
        traits = {"context": self.context}
        if self.hit_rule:
            traits["hit_granularity"] = self.hit_rule.granularity
            traits["recomputed_blocks"] = self.hit_rule.recomputed_blocks
        return traits
