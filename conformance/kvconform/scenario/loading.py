"""From a scenario file to a case, or to a message that says what is wrong with the file."""

import json
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import get_type_hints

from pydantic import TypeAdapter, ValidationError

from kvconform.jsonfiles import ScenarioError, UnreadableError, explain, read_json
from kvconform.ops.requests import Admit, Release
from kvconform.ops.serving import Fork
from kvconform.ops.steps import Reserve, Run
from kvconform.protocol import Capability, Traits
from kvconform.scenario.format import Scenario
from kvconform.scenario.playing import play
from kvconform.sim.case import Case
from kvconform.spec.clause import RETIRED

MAX_BYTES = 16 * 2**20
_TRAIT_TYPES = get_type_hints(Traits)


def as_case(scenario: Scenario, case_id: str) -> Case:
    if not scenario.lenient:
        _check_order(scenario)
    config = scenario.config()
    clauses = tuple(scenario.clauses) or ("KV-1",)
    script = partial(play, scenario)
    needs, traits = _requirements(scenario)
    needs = needs.union(*(other.config(config).needs() for other in scenario.managers.values()))
    return Case(
        case_id, clauses, config, script, needs, traits, has_fixed_pool=True, is_asked_for=True
    )


def validate(document: object) -> Scenario:
    try:
        return Scenario.model_validate_json(json.dumps(document))
    except ValidationError as error:
        raise ScenarioError(explain(error, document)) from None


def read_scenario(path: Path) -> Scenario:
    try:
        document = read_json(path, MAX_BYTES)
    except UnreadableError as error:
        raise ScenarioError(str(error)) from None
    if isinstance(document, dict):
        if document.get("version", 1) != 1:
            raise ScenarioError(f"this kvconform reads version 1, not {document['version']!r}")
        if "requests" in document:
            raise ScenarioError("it has `requests`, which are for a server. Give --impl=URL")
        clauses = document.get("clauses")
        if isinstance(clauses, list):
            document["clauses"] = [clause for clause in clauses if clause not in RETIRED]
    return validate(document)


def _check_order(scenario: Scenario) -> None:
    """Refuse the mistakes that show without running the steps, such as a request never admitted."""
    live_in: dict[str, set[str]] = defaultdict(set)
    for index, step in enumerate(scenario.steps):
        where, live = f"steps[{index}]", live_in[step.manager]
        for name in [*step.requests(), *getattr(step, "wanted", ())]:
            if name not in live:
                raise ScenarioError(f"{where}: {name!r} is not live: admit it first")
        if isinstance(step, Admit):
            if step.request in live:
                raise ScenarioError(f"{where}: {step.request!r} is already live")
            if next(iter(step.tokens), None) is None:
                raise ScenarioError(f"{where}: a prompt needs at least one token")
            if step.external and not scenario.connector:
                raise ScenarioError(f'{where}: `external` needs "connector": true')
            live.add(step.request)
        elif isinstance(step, Release):
            live.remove(step.request)
        elif isinstance(step, Fork):
            live.add(step.child)


def _requirements(scenario: Scenario) -> tuple[frozenset[Capability], dict[str, object]]:
    """The capabilities and the traits that `requires` lists, or that the steps need."""
    entries, capabilities, traits = list(scenario.requires), set(), {}
    for step, following in zip(scenario.steps, [*scenario.steps[1:], Run()], strict=False):
        # A reservation that runs straight away is a plain step.
        if not (isinstance(step, Reserve) and isinstance(following, Run)):
            entries += step.needs()
    for entry in dict.fromkeys(entries):
        name, _, value = entry.partition("=")
        try:
            if name in _TRAIT_TYPES:
                traits[name] = TypeAdapter(_TRAIT_TYPES[name]).validate_python(value or "true")
            else:
                capabilities.add(Capability(entry))
        except ValueError:
            is_trait = name in _TRAIT_TYPES
            problem = (
                f"is no value of the trait {name}" if is_trait else "is no capability or trait"
            )
            raise ScenarioError(f"requires: {entry!r} {problem}") from None
    return frozenset(capabilities), traits
