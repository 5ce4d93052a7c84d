"""The `case` decorator, which turns one story into a case for each combination of parameters."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, product
from typing import Any, TypeVar

from kvconform.driver.errors import NoRoom, UnmetPrecondition
from kvconform.protocol import Capability, Declaration, Layer
from kvconform.sim.case import Case
from kvconform.sim.presets import POLICIES, take_config
from kvconform.sim.sim import Sim

Script = TypeVar("Script", bound=Callable[..., None])

_DEFAULT_BLOCK = 4
BLOCKS = [1, 4, 16, 32, 128]
WIDE_BLOCKS = BLOCKS[1:]
"""The sizes at which a block can be partly matched."""
EDGES = [-1, 0, 1]
"""Added to a length, these put it on each side of a block boundary."""
ON_OFF = [True, False]
REUSE = [Capability.REUSE]
DELAYED_POLICIES = POLICIES[1:]

_CHUNKS: dict[str, Callable[[int], int | None]] = {
    "short": lambda block: max(1, block * 3 // 4),
    "block": lambda block: block,
    "long": lambda block: block + block // 2 + 1,
    "whole": lambda block: None,
}
CHUNKS = list(_CHUNKS)


@dataclass(frozen=True)
class Story:
    """A script, with the arguments of one `case` decorator."""

    script: Callable[..., None]
    clauses: tuple[str, ...]
    needs: frozenset[Capability]
    traits: Mapping[str, object]
    parameters: Mapping[str, Any]

    @property
    def axes(self) -> dict[str, list[Any]]:
        """The parameters that are lists. Each combination of their values is one case."""
        return {
            name: values for name, values in self.parameters.items() if isinstance(values, list)
        }

    @property
    def blocks(self) -> list[int]:
        return self.axes.get("block") or [self.parameters.get("block", _DEFAULT_BLOCK)]

    @property
    def least_block(self) -> int:
        """The shortest block in which every step of the story is sure to be possible."""
        return min(_DEFAULT_BLOCK, *self.blocks)

    def takes(self, values: Mapping[str, Any]) -> bool:
        """Whether `values` are exactly this story's parameters, with one value for each axis."""
        choices = {name: [value] for name, value in self.parameters.items()} | self.axes
        return values.keys() == choices.keys() and all(values[k] in choices[k] for k in choices)

    def case(self, name: str, chosen: Mapping[str, Any], layers: tuple[Layer, ...] = ()) -> Case:
        arguments = {"block": _DEFAULT_BLOCK, **self.parameters, **chosen}
        chunk = _CHUNKS[arguments.pop("chunk", "whole")](arguments["block"])
        timeout_factor = arguments.pop("timeout_factor", 1)
        arguments.pop("thorough", None)
        config = take_config(arguments, layers)
        script = partial(self.script, **arguments)
        if config.block < self.least_block:
            script = partial(_tell_in_short_blocks, script)
        return Case(
            name,
            self.clauses,
            config,
            script,
            self.needs,
            self.traits,
            chunk,
            timeout_factor=timeout_factor,
        )

    def cases(self) -> Iterator[Case]:
        choices = [dict(zip(self.axes, row, strict=True)) for row in product(*self.axes.values())]
        cases = [self.case(_name(self.script, chosen), chosen) for chosen in choices]
        # The cases that need neither policies nor partial reuse cover their pairs by themselves,
        # as a backend without those capabilities runs no others.
        optional = {Capability.POLICIES, Capability.PARTIAL_REUSE} - self.needs
        plain = [i for i, case in enumerate(cases) if optional.isdisjoint(case.needs)]
        usual = _covering_pairs(choices, [plain, range(len(cases))])
        for index, (case, chosen) in enumerate(zip(cases, choices, strict=True)):
            is_thorough = index not in usual or self.parameters.get("thorough", False)
            yield replace(case, is_thorough=is_thorough, fit=partial(self._fit, case, chosen))

    def usable_blocks(self, declared: Collection[int]) -> list[int]:
        """The declared block sizes that are long enough for this story, or else the longest."""
        long_enough = sorted(size for size in declared if size >= self.least_block)
        return long_enough or [max(declared)]

    def _fit(self, case: Case, chosen: Mapping[str, Any], declared: Declaration) -> Case:
        """Give the case a declared block size, if the backend takes none of the story's."""
        if declared.block_sizes is None or not set(self.blocks).isdisjoint(declared.block_sizes):
            return case
        sizes = self.usable_blocks(declared.block_sizes)
        block = sizes[self.blocks.index(case.config.block) % len(sizes)]
        if block < self.least_block and Capability.COPY_ON_PARTIAL_REUSE in case.needs:
            return case  # Such a story expects hits at certain offsets inside a block.
        return self.case(case.id, {**chosen, "block": block})


def _tell_in_short_blocks(script: Callable[[Sim], None], sim: Sim) -> None:
    """Run a script in blocks that are shorter than it was written for.

    A length such as one token less than a block may then be 0, and a request may overflow the pool.
    Either cuts the case short.
    """
    try:
        script(sim)
    except (NoRoom, UnmetPrecondition) as error:
        sim.loop.notes.cut_short = f"in blocks of {sim.block}, {error}"


STORIES: dict[str, list[Story]] = defaultdict(list)
"""The stories of each module. Their order thus does not depend on the order of imports."""
REACHES: dict[str, tuple[str, ...]] = {}
"""The situations that each script must reach, by the script's name."""


def case(
    *clauses: str,
    needs: Iterable[Capability] = (),
    traits: Mapping[str, object] | None = None,
    **parameters: Any,
) -> Callable[[Script], Script]:
    """Register a script. A parameter that is a list is an axis, and becomes part of the id.

    `chunk`, `timeout_factor`, `thorough` and the parameters of `take_config` configure the suite
    and the manager. Any other is passed to the script.
    """

    def register(script: Script) -> Script:
        story = Story(script, clauses, frozenset(needs), traits or {}, parameters)
        STORIES[script.__module__].append(story)
        return script

    return register


def reaches(*situations: str) -> Callable[[Script], Script]:
    """Name the situations that a script exists to bring about.

    A test checks that the script reaches them on the reference, with each value of each axis.
    """

    def register(script: Script) -> Script:
        REACHES[script.__name__] = situations
        return script

    return register


def _name(script: Callable[..., None], chosen: Mapping[str, Any]) -> str:
    label = ",".join(f"{name}={_label(value)}" for name, value in chosen.items())
    return script.__name__ + (f"[{label}]" if label else "")


def _label(value: object) -> object:
    if isinstance(value, bool):
        return "on" if value else "off"
    return value


def _pairs(choice: Mapping[str, Any]) -> set[object]:
    """The values and pairs of values that a choice covers.

    A large block size is worth trying once, so it is in no pair. `None` is there so that a story
    without axes has something to cover, and its one case is picked.
    """
    paired = [item for item in choice.items() if item[0] != "block" or item[1] <= 16]
    return {*choice.items(), *combinations(paired, 2), None}


def _covering_pairs(
    choices: Sequence[Mapping[str, Any]], subsets: Iterable[Sequence[int]]
) -> set[int]:
    """Pick the indices of a few choices that cover all of `_pairs`, for each subset in turn."""
    pairs = list(map(_pairs, choices))
    picked: set[int] = set()
    for subset in subsets:
        missing = set().union(*(pairs[i] for i in subset))
        missing = missing.difference(*(pairs[i] for i in picked))
        while missing:
            best = max(subset, key=lambda i: len(pairs[i] & missing))
            picked.add(best)
            missing -= pairs[best]
    return picked
