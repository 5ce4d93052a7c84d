"""The `story` decorator, which turns a script of requests into cases for a server."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from typing import Any, TypeVar

from kvconform.server.case import ServerCase
from kvconform.server.scenario import Request
from kvconform.server.subject import Feature, Server

Requests = Iterator[Request]
Story = TypeVar("Story", bound=Callable[..., Requests])

STORIES: list[ServerCase] = []
"""The cases of all stories. They run in the order in which they are written."""


def story(
    *clauses: str, needs: Iterable[Feature] = (), quick: bool = False, **axes: list[Any]
) -> Callable[[Story], Story]:
    """Register a case for each combination of the axes. With `quick`, `--quick` runs the first."""

    def register(script: Story) -> Story:
        for index, values in enumerate(product(*axes.values())):
            chosen = dict(zip(axes, values, strict=True))
            label = ",".join(f"{name}={value}" for name, value in chosen.items())
            name = script.__name__ + (f"[{label}]" if label else "")
            scenarios = partial(_scenarios_of, partial(script, **chosen))
            is_quick = quick and index == 0
            STORIES.append(ServerCase(name, clauses, scenarios, frozenset(needs), is_quick))
        return script

    return register


def _scenarios_of(
    script: Callable[[Server], Requests], server: Server, seed: int
) -> list[list[Request]]:
    return [list(script(server))]
