"""Makes a failing scenario short: drops steps, then tokens and details, while it still fails."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from kvconform.engine.recording import Document, compress
from kvconform.scenario.format import expand

Steps = list[Document]

_MOST_REPLAYS = 600
_WHOLE = 4096
"""A chunk that takes a whole prompt, and so makes its later steps needless."""
_OPTIONAL = (
    "scope",
    "media",
    "conversation",
    "priority",
    "prefill_only",
    "load",
    "external",
    "save",
)


def shrink(scenario: Document, fails: Callable[[Document], bool]) -> Document:
    """A lenient scenario skips what a removal has made unlawful, so any subset of it can run."""
    steps, budget = scenario["steps"], _MOST_REPLAYS
    while budget:
        before = steps
        for simplify in (_without_requests, _without_runs, _with_simpler_steps):
            position = 0
            while budget and (candidate := _nth(simplify(steps), position)) is not None:
                budget -= 1
                if candidate and fails(scenario | {"steps": candidate}):
                    steps = candidate
                else:
                    position += 1
        if steps is before:
            break
    return scenario | {"steps": steps}


def _nth(candidates: Iterator[Steps], position: int) -> Steps | None:
    return next(islice(candidates, position, None), None)


def _without_requests(steps: Steps) -> Iterator[Steps]:
    for name in dict.fromkeys(step["request"] for step in steps if "request" in step):
        yield [s for step in steps if step.get("request") != name and (s := _without(step, name))]


def _without(step: Document, name: str) -> Document | None:
    """The step without this request's part, or `None` if that was all of it."""
    for field in ("wanted", "sampled"):
        if name in step.get(field, ()):
            rest = {other: value for other, value in step[field].items() if other != name}
            return step | {field: rest} if rest else None
    return step


def _without_runs(steps: Steps) -> Iterator[Steps]:
    size = len(steps) // 2
    while size:
        for start in range(0, len(steps), size):
            yield steps[:start] + steps[start + size :]
        size //= 2


def _with_simpler_steps(steps: Steps) -> Iterator[Steps]:
    for index, step in enumerate(steps):
        for simpler in _simpler(step):
            yield [*steps[:index], simpler, *steps[index + 1 :]]


def _simpler(step: Document) -> Iterator[Document]:
    for field in _OPTIONAL:
        if field in step and step["op"] != "close":
            yield {key: value for key, value in step.items() if key != field}
    if step["op"] in ("reserve", "revert"):
        yield step | {"op": "step"}
    wanted: dict[str, Any] = step.get("wanted", {})
    if any(count < _WHOLE for count in wanted.values()):
        yield step | {"wanted": dict.fromkeys(wanted, _WHOLE)}
    if "media" not in step and len(tokens := expand(step.get("tokens", []))) > 1:
        yield step | {"tokens": compress(tokens[: len(tokens) // 2])}
