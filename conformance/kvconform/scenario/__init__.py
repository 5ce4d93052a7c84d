"""Scenario files: scripts of calls in JSON, which `kvconform replay` runs."""

from typing import Any

from kvconform.engine.case import Case
from kvconform.jsonfiles import DIALECT
from kvconform.resources import shipped
from kvconform.scenario.format import Scenario
from kvconform.scenario.loading import ScenarioError, load_case

__all__ = ["ScenarioError", "golden_cases", "json_schema", "load_case"]


def golden_cases() -> list[Case]:
    """The scenarios that ship with the suite."""
    folder = shipped("golden/scenarios")
    if not (paths := sorted(folder.glob("*.json"))):
        raise ScenarioError(f"the golden scenarios are missing from {folder}")
    return [load_case(path, f"golden[{path.stem}]") for path in paths]


def json_schema() -> dict[str, Any]:
    return DIALECT | Scenario.model_json_schema()
