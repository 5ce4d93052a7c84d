"""From the options of `simulate` to the configuration of a manager."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import ceil
from typing import Any

from kvconform.driver.config import MOST_BLOCKS, Config, Subject
from kvconform.driver.errors import NoVerdict
from kvconform.driver.rules import blocks_for
from kvconform.llm_args.assignments import assign
from kvconform.perf.workloads.retention import Rule
from kvconform.perf.workloads.survey import Survey
from kvconform.protocol import Capability, Layer

EXTRA_BLOCKS = 3
"""A request may leave a partial block, a copy of it, and the state before its last."""

_TOKEN_BYTES = 16
_TIER_SIZES = "host_cache_size", "disk_cache_size"
_SIMULATED = re.compile(
    "block_reuse_config|mamba_state|partial_reuse|enable_block_reuse|pool_ratio|tokens_per_block|"
    "host_cache|disk_|offload_min_priority|max_tokens|max_num_tokens|max_seq_len"
)
"""The settings that the protocol, or the replay itself, gives a meaning."""


def parse_layers(text: str) -> tuple[Layer, ...]:
    """One layer stands for all of its kind."""
    layers = []
    for name in map(str.strip, text.split(",")):
        if name in ("full", "recurrent"):
            layers.append(Layer("full" if name == "full" else "recurrent"))
        elif (match := re.fullmatch(r"window:(\d{1,9})", name)) and int(match[1]) > 1:
            layers.append(Layer("window", window=int(match[1])))
        else:
            raise NoVerdict(
                f"--layers takes full, recurrent and window:TOKENS from 2 tokens on, not {name!r}."
            )
    return tuple(dict.fromkeys(layers))


@dataclass(frozen=True)
class Settings:
    layers: tuple[Layer, ...]
    tokens_per_block: int
    capacity: int | None = None
    """In tokens, for each kind of layer. `None` is enough for nothing ever to be evicted."""
    assignments: Sequence[str] = ()
    retention: Sequence[Rule] = ()

    def warnings(self) -> list[str]:
        """Raises `NoVerdict` if an assignment is invalid."""
        cache = self._llm_args()["kv_cache_config"]
        token_bytes = _bytes_of_a_token(self.layers)
        ignored = [
            f"warning: --set {assignment} is passed on, but an implementation may ignore it."
            for assignment in self.assignments
            if not _SIMULATED.search(assignment)
        ]
        tiers = [
            f"warning: {key} holds {int(cache[key]) // token_bytes:,} tokens, as a token "
            f"takes {token_bytes} bytes here. In a real model it takes far more."
            for key in _TIER_SIZES
            if cache.get(key)
        ]
        return ignored + tiers

    @property
    def is_unbounded(self) -> bool:
        return not self._llm_args()["kv_cache_config"].get("max_tokens")

    def config(self, subject: Subject, survey: Survey, room: int = 0) -> Config:
        """The manager's configuration for this trace.

        If the settings are unbounded, each kind of layer gets space for `room` computed tokens.
        Raises `NoVerdict` if they are invalid, or need what the subject has not declared.
        """
        llm_args = self._llm_args()
        cache = llm_args["kv_cache_config"]
        block = cache.setdefault("tokens_per_block", self.tokens_per_block)
        room += EXTRA_BLOCKS * block * survey.requests
        # Divided by a tiny share, a float would overflow before the limit on the pools is checked.
        smallest_share = Fraction(min(cache.get("pool_ratio") or [1]) * len(self.layers))
        cache["max_tokens"] = cache.get("max_tokens") or ceil(room / min(1, smallest_share))
        if cache.get("max_gpu_total_bytes") or self.capacity not in (None, cache["max_tokens"]):
            raise NoVerdict("give the size of the pool with --capacity alone.")
        defaults = {"max_seq_len": survey.longest + 1, "max_batch_size": 1, "max_num_tokens": 8192}
        llm_args |= {key: llm_args.get(key) or value for key, value in defaults.items()}
        config = Config(llm_args, self.layers)
        needs = config.needs() | ({Capability.RETENTION_RANGES} if self.retention else set())
        _require(needs, subject)
        _check(config, subject, survey)
        return config

    def _llm_args(self) -> dict[str, Any]:
        cache: dict[str, Any] = {"tokens_per_block": self.tokens_per_block}
        if self.capacity:
            cache["max_tokens"] = self.capacity
        if any(layer.kind == "recurrent" for layer in self.layers):
            # In real traces, a turn often differs from the last prompt just before that one ends.
            cache["mamba_state_config"] = {"additional_snapshot_offsets_from_end": [0, 512]}
        llm_args: dict[str, Any] = {"kv_cache_config": cache}
        try:
            assign(llm_args, self.assignments)
        except ValueError as error:
            raise NoVerdict(str(error)) from None
        return llm_args


def _bytes_of_a_token(layers: Sequence[Layer]) -> int:
    return _TOKEN_BYTES * len(layers)


def _require(needs: set[Capability], subject: Subject) -> None:
    declared = subject.declaration
    if lacking := sorted(need.value for need in needs - set(declared.capabilities)):
        raise NoVerdict(f"these settings need {', '.join(lacking)}, which {declared.name} lacks.")


def _check(config: Config, subject: Subject, survey: Survey) -> None:
    declared = subject.declaration
    if declared.block_sizes and config.block not in declared.block_sizes:
        sizes = sorted(declared.block_sizes)
        raise NoVerdict(f"{declared.name} takes only blocks of {sizes}. Pass --tokens-per-block.")
    tier_bytes = sum(config.setting(key) or 0 for key in _TIER_SIZES)
    tokens = config.setting("max_tokens") + tier_bytes // _bytes_of_a_token(config.layers)
    if (blocks := blocks_for(tokens, config.block)) > MOST_BLOCKS:
        raise NoVerdict(
            f"the pools would have {blocks:,} blocks, and the limit is {MOST_BLOCKS:,}. Pass a "
            "smaller --capacity, host_cache_size or disk_cache_size, or a larger "
            f"--tokens-per-block. A token takes {_TOKEN_BYTES} bytes for each kind of layer."
        )
    if len(config.setting("pool_ratio") or config.layers) != len(config.layers):
        raise NoVerdict(f"pool_ratio needs {len(config.layers)} entries, one for each of --layers.")
    if config.llm_args["max_seq_len"] < survey.longest:
        raise NoVerdict(f"the trace needs a max_seq_len of {survey.longest} or more.")
