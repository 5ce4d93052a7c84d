"""Makes a failing scenario short: drops steps, then tokens and details, while it still fails."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, fields, replace
from itertools import islice
from typing import Any

from kvconform.ops.steps import Batch, Step
from kvconform.scenario.format import Scenario

Steps = list[Any]

_MOST_REPLAYS = 600
_WHOLE = 4096
"""A chunk that takes a whole prompt, and so makes its later steps needless."""


def shrink(scenario: Scenario, fails: Callable[[Scenario], bool]) -> Scenario:
    """Return a smaller scenario that still fails.

    The scenario must be lenient, so that a step which a removal has made invalid is skipped.
    """
    budget, before = _MOST_REPLAYS, None
    while scenario is not before:
        before = scenario
        for simplify in (_without_requests, _without_slices, _with_simpler_steps):
            position = 0
            while budget:
                steps = next(islice(simplify(scenario.steps), position, None), None)
                if steps is None:
                    break
                budget -= 1
                smaller = scenario.model_copy(update={"steps": steps})
                if steps and fails(smaller):
                    scenario = smaller
                else:
                    position += 1
    return scenario


def _without_requests(steps: Steps) -> Iterator[Steps]:
    for name in dict.fromkeys(step.request for step in steps if hasattr(step, "request")):
        yield [rest for step in steps if (rest := _without(step, name))]


def _without(step: Any, name: str) -> Any:
    """The step without this request's part, or `None` if that was all of it."""
    for field, value in vars(step).items():
        if isinstance(value, Mapping) and name in value:
            rest = {other: value[other] for other in value if other != name}
            return replace(step, **{field: rest}) if rest else None
    return None if getattr(step, "request", None) == name else step


def _without_slices(steps: Steps) -> Iterator[Steps]:
    size = len(steps)
    while size := size // 2:
        for start in range(0, len(steps), size):
            yield steps[:start] + steps[start + size :]


def _with_simpler_steps(steps: Steps) -> Iterator[Steps]:
    for index, step in enumerate(steps):
        for simpler in _simpler(step):
            yield [*steps[:index], simpler, *steps[index + 1 :]]


def _simpler(step: Any) -> Iterator[Any]:
    for field in fields(step):
        if field.default not in (MISSING, getattr(step, field.name)):
            yield replace(step, **{field.name: field.default})
    if isinstance(step, Batch) and not isinstance(step, Step):
        yield Step(step.wanted, manager=step.manager)
    if isinstance(step, Batch) and any(count < _WHOLE for count in step.wanted.values()):
        yield replace(step, wanted=dict.fromkeys(step.wanted, _WHOLE))
    tokens = list(getattr(step, "tokens", ()))
    if len(tokens) > 1 and not getattr(step, "media", ()):
        yield replace(step, tokens=tokens[: len(tokens) // 2])
