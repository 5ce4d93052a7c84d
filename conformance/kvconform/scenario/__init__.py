"""Scenario files: scripts of calls in JSON, which `kvconform replay` runs."""

from pathlib import Path
from typing import Any

from kvconform.engine.case import Case
from kvconform.scenario.format import Scenario
from kvconform.scenario.loading import ScenarioError, load_case

__all__ = ["ScenarioError", "golden_cases", "json_schema", "load_case"]


def golden_cases() -> list[Case]:
    """The scenarios that ship with the suite. A wheel has them inside the package."""
    package = Path(__file__).parents[1]
    root = package if (package / "golden").is_dir() else package.parents[1]
    if not (paths := sorted((root / "golden" / "scenarios").glob("*.json"))):
        raise ScenarioError(f"the golden scenarios are missing from {root}")
    return [load_case(path, f"golden[{path.stem}]") for path in paths]


def json_schema() -> dict[str, Any]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | Scenario.model_json_schema()
