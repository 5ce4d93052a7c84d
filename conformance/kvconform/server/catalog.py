"""The cases for a server: written, random, and read from scenario files."""

from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path

from kvconform.jsonfiles import ScenarioError
from kvconform.server.case import ServerCase
from kvconform.server.registry import STORIES
from kvconform.server.scenario import read_scenario
from kvconform.server.walks import walk_cases


@cache
def catalog() -> list[ServerCase]:
    import_module("kvconform.server.stories")  # Importing it fills `STORIES`.
    return [*STORIES, *walk_cases()]


def load_case(path: Path) -> ServerCase:
    """Read a scenario file as a case. Raises `ScenarioError`."""
    name = f"scenario[{path}]"
    try:
        scenario = read_scenario(path)
    except ScenarioError as error:
        raise ScenarioError(f"{path}: {error}") from None
    named = scenario.case
    if named is None:
        return ServerCase(name, ("SERVE-1",), lambda *_: [scenario.requests], is_asked_for=True)
    case = next((case for case in catalog() if case.id == named.id), None)
    if case is None:
        raise ScenarioError(f"{path}: case.id: no case for a server is called {named.id!r}")
    scenarios = case.scenarios
    return replace(case, id=name, scenarios=lambda server, _: scenarios(server, named.seed))
