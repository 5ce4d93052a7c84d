"""The `case` decorator, which turns one script into a case for each combination of parameters."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import product
from typing import Any, TypeVar

from kvconform.engine.case import Case
from kvconform.engine.config import Config
from kvconform.protocol import Capability, Layer, Setup
from kvconform.shapes import SHAPES

Script = TypeVar("Script", bound=Callable[..., None])

BLOCKS = [1, 4, 16, 32, 128]
WIDE_BLOCKS = BLOCKS[1:]
"""The sizes at which a block can be partly matched."""
EDGES = [-1, 0, 1]
"""Added to a length, these put it on each side of a block boundary."""
ON_OFF = [True, False]
POLICIES = ["all_reusable", "per_request", "per_conversation"]
DELAYED_POLICIES = POLICIES[1:]

_CHUNKS: dict[str, Callable[[int], int | None]] = {
    "short": lambda block: max(1, block * 3 // 4),
    "block": lambda block: block,
    "long": lambda block: block + block // 2 + 1,
    "whole": lambda block: None,
}
CHUNKS = list(_CHUNKS)

_SETTINGS = {
    "block": "tokens_per_block",
    "reuse": "enable_block_reuse",
    "partial": "enable_partial_reuse",
    "copy": "copy_on_partial_reuse",
    "policy": "block_reuse_config.policy",
    "turns": "block_reuse_config.max_num_turns",
    "events": "event_buffer_max_size",
}

SNAPSHOTS: dict[str, Callable[[int], dict[str, Any]]] = {
    "usual": lambda block: {
        "periodic_snapshot_interval": 4 * block,
        "additional_snapshot_offsets_from_end": [0],
    },
    "none": lambda block: {},
    "aligned": lambda block: {"periodic_snapshot_interval": 2 * block},
    "unaligned": lambda block: {"periodic_snapshot_interval": block + block // 2 + 1},
    "from-start": lambda block: {
        "additional_snapshot_offsets_from_start": [1, block + 1, 3 * block, 1000 * block]
    },
    "from-end": lambda block: {
        "additional_snapshot_offsets_from_end": [0, 1, 2 * block, 1000 * block]
    },
    "branch": lambda block: {
        "additional_snapshot_offsets_from_end": [0],
        "enable_branch_snapshot": True,
    },
}

REGISTERED: dict[str, list[Case]] = defaultdict(list)
"""By module, so that their order does not depend on the order of imports."""


def case(
    *clauses: str,
    needs: Iterable[Capability] = (),
    traits: Mapping[str, object] | None = None,
    **parameters: Any,
) -> Callable[[Script], Script]:
    """Register a script. A parameter that is a list is an axis, and becomes part of the id.

    These configure the manager and the engine: `pages`, `host` and `disk` (in blocks), `shape`,
    `snapshots`, `chunk`, `connector`, `store`, `max_drafts`, `max_seq_len` and the keys of
    `_SETTINGS`. Any other parameter is passed to the script.
    """
    axes = {name: values for name, values in parameters.items() if isinstance(values, list)}

    def register(script: Script) -> Script:
        for values in product(*axes.values()):
            chosen = dict(zip(axes, values, strict=True))
            label = ",".join(f"{name}={_label(value)}" for name, value in chosen.items())
            arguments = {"block": 4, **parameters, **chosen}
            chunk = _CHUNKS[arguments.pop("chunk", "whole")](arguments["block"])
            config = take_config(arguments)
            name = script.__name__ + (f"[{label}]" if label else "")
            bound = partial(script, **arguments)
            REGISTERED[script.__module__].append(
                Case(name, clauses, config, bound, frozenset(needs), traits or {}, chunk)
            )
        return script

    return register


def _label(value: object) -> str:
    return ("off", "on")[value] if isinstance(value, bool) else str(value)


def take_config(arguments: dict[str, Any], layers: tuple[Layer, ...] = ()) -> Config:
    """Removes the arguments that it uses. Without `layers`, they name a shape."""
    tokens = arguments.pop("pages", 48) * arguments["block"]
    # Upstream refuses to resume requests in a pool that is 95% full, unless it is told otherwise.
    cache: dict[str, Any] = {"max_tokens": tokens, "max_util_for_resume": 1.0}
    for name, path in _SETTINGS.items():
        if name in arguments:
            *sections, key = path.split(".")
            section = cache.setdefault(sections[0], {}) if sections else cache
            section[key] = arguments.pop(name)
    layers = layers or SHAPES[arguments.pop("shape", "llama")](cache["tokens_per_block"])
    if any(layer.kind == "recurrent" for layer in layers):
        snapshots = SNAPSHOTS[arguments.pop("snapshots", "usual")]
        cache["mamba_state_config"] = snapshots(cache["tokens_per_block"])
    llm_args = {"max_seq_len": arguments.pop("max_seq_len", 16 * tokens), "kv_cache_config": cache}
    for tier in ("host", "disk"):
        if blocks := arguments.pop(tier, 0):
            cache[f"{tier}_cache_size"] = blocks * Setup(llm_args, layers).block_bytes
    attached = {name: arguments.pop(name) for name in ("connector", "store") if name in arguments}
    return Config(llm_args, layers, **attached, max_drafts=arguments.pop("max_drafts", 0))
