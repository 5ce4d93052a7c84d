"""From a scenario file to a case, or to a message that says what is wrong with the file."""

import json
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from kvconform.engine.case import Case
from kvconform.engine.config import Config
from kvconform.jsonfiles import UnreadableError, read_json
from kvconform.protocol import Capability, Traits
from kvconform.scenario import format as fmt
from kvconform.scenario.play import play

MAX_BYTES = 16 * 2**20
_NEEDED_BY_OP = {
    "probe": [Capability.PROBE],
    "revert": [Capability.REVERT],
    "close": [Capability.CLOSE_CONVERSATION],
    "stats": [Capability.STATS],
    "reserve": [Capability.RUN_AHEAD],
    "suspend": [Capability.SUSPEND],
    "reset": [Capability.RESET],
}


class ScenarioError(Exception):
    """The file is not a scenario. The message says why."""


def load_case(path: Path, case_id: str | None = None) -> Case:
    try:
        return as_case(_parse(path), case_id or f"scenario[{path}]")
    except ScenarioError as error:
        raise ScenarioError(f"{path}: {error}") from None


def as_case(scenario: fmt.Scenario, case_id: str) -> Case:
    if scenario.case:
        from kvconform.cases import catalog  # It holds the golden scenarios, and so imports this.

        if found := [case for case in catalog() if case.id == scenario.case.id]:
            return replace(found[0], id=case_id, seed=scenario.case.seed)
        raise ScenarioError(f"case.id: the suite has no case {scenario.case.id!r}")
    if not scenario.lenient:
        _check_order(scenario)
    capabilities, traits = _requirements(scenario)
    layers = tuple(layer.value() for layer in scenario.layers)
    config = Config(
        scenario.llm_args.value(), layers, scenario.connector, max_drafts=scenario.max_drafts
    )
    clauses = tuple(scenario.clauses) or ("KV-1",)
    return Case(case_id, clauses, config, partial(play, scenario), capabilities, traits)


def validate(document: object) -> fmt.Scenario:
    try:
        return fmt.Scenario.model_validate_json(json.dumps(document))
    except ValidationError as error:
        raise ScenarioError(_explain(error, document)) from None


def _parse(path: Path) -> fmt.Scenario:
    try:
        document = read_json(path, MAX_BYTES)
    except UnreadableError as error:
        raise ScenarioError(str(error)) from None
    if isinstance(document, dict) and document.get("version", 1) != 1:
        raise ScenarioError(f"this kvconform reads version 1, not {document['version']!r}")
    return validate(document)


def _explain(error: ValidationError, document: Any) -> str:
    """The first problem at each place, without the names that pydantic gives to union members."""
    problems: dict[str, str] = {}
    for problem in error.errors():
        place, value = "", document
        for key in problem["loc"]:
            if isinstance(value, list) and isinstance(key, int) and key < len(value):
                place, value = f"{place}[{key}]", value[key]
            elif isinstance(value, dict) and key in value:
                place, value = f"{place}.{key}", value[key]
        if problem["type"] == "missing":
            place += f".{problem['loc'][-1]}"
        problems.setdefault(place.lstrip(".") or "the document", problem["msg"])
    return "; ".join(f"{place}: {text}" for place, text in list(problems.items())[:5])


def _check_order(scenario: fmt.Scenario) -> None:
    """The suite makes only lawful calls, so a scenario must not ask for others."""
    live: set[str] = set()
    for index, step in enumerate(scenario.steps):
        if problem := _unlawful(step, live, scenario):
            raise ScenarioError(f"steps[{index}]: {problem}")
        if isinstance(step, fmt.Admit | fmt.Release):
            live ^= {step.request}


def _unlawful(step: fmt.Step, live: set[str], scenario: fmt.Scenario) -> str | None:
    named: Iterable[str] = ()
    match step:
        case fmt.Admit() if step.request in live:
            return f"{step.request!r} is already live"
        case fmt.Admit() if not fmt.expand(step.tokens):
            return "a prompt needs at least one token"
        case fmt.Admit() if step.external and not scenario.connector:
            return '`external` needs "connector": true'
        case fmt.Prefill() | fmt.Decode() | fmt.Release():
            named = [step.request]
        case fmt.Append():
            named = step.sampled
        case fmt.Batch():
            named = step.wanted
    return next(
        (f"{name!r} is not live: admit it first" for name in named if name not in live), None
    )


def _requirements(scenario: fmt.Scenario) -> tuple[frozenset[Capability], dict[str, object]]:
    """What `requires` lists, and what the steps cannot do without."""
    capabilities: set[Capability] = set()
    traits = {}
    trait_types = get_type_hints(Traits)
    for entry in scenario.requires:
        name, _, value = entry.partition("=")
        try:
            if name in trait_types:
                traits[name] = TypeAdapter(trait_types[name]).validate_python(value or "true")
            else:
                capabilities.add(Capability(entry))
        except ValueError:
            raise ScenarioError(f"requires: {entry!r} is no capability or trait") from None
    for step in scenario.steps:
        capabilities.update(_NEEDED_BY_OP.get(step.op, ()))
        if step.op == "load-fails":
            traits["recovers_async_loads"] = True
        if isinstance(step, fmt.Admit) and step.load == "failing":
            traits["recovers_sync_loads"] = True
        if isinstance(step, fmt.Lookup):
            used = {
                Capability.LORA: step.scope.lora_id is not None,
                Capability.SALT: step.scope.salt is not None,
                Capability.MEDIA: bool(step.media),
            }
            capabilities |= {capability for capability, needed in used.items() if needed}
    return frozenset(capabilities), traits
