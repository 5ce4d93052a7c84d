"""The `case` decorator, which turns one script into a case for each combination of parameters."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import product
from typing import Any, TypeVar

from kvconform.configs import POLICIES, take_config
from kvconform.protocol import Capability
from kvconform.sim.case import Case

Script = TypeVar("Script", bound=Callable[..., None])

BLOCKS = [1, 4, 16, 32, 128]
WIDE_BLOCKS = BLOCKS[1:]
"""The sizes at which a block can be partly matched."""
EDGES = [-1, 0, 1]
"""Added to a length, these put it on each side of a block boundary."""
ON_OFF = [True, False]
DELAYED_POLICIES = POLICIES[1:]

_CHUNKS: dict[str, Callable[[int], int | None]] = {
    "short": lambda block: max(1, block * 3 // 4),
    "block": lambda block: block,
    "long": lambda block: block + block // 2 + 1,
    "whole": lambda block: None,
}
CHUNKS = list(_CHUNKS)

REGISTERED: dict[str, list[Case]] = defaultdict(list)
"""By module, so that their order does not depend on the order of imports."""


def case(
    *clauses: str,
    needs: Iterable[Capability] = (),
    traits: Mapping[str, object] | None = None,
    **parameters: Any,
) -> Callable[[Script], Script]:
    """Register a script. A parameter that is a list is an axis, and becomes part of the id.

    These configure the manager and the suite: `pages`, `host` and `disk` (in blocks), `shape`,
    `snapshots`, `chunk`, `connector`, `store`, `max_drafts`, `max_seq_len` and the settings of
    `take_config`. Any other parameter is passed to the script.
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
