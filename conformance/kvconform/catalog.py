"""The list of all cases: written, generated, and shipped as scenario files."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

from kvconform.cases import stories
from kvconform.cases.conditions import conditioned_cases
from kvconform.cases.llm_args import config_cases
from kvconform.cases.parity import parity_cases
from kvconform.fuzz.features import feature_cases
from kvconform.fuzz.serving import serving_cases
from kvconform.fuzz.walks import walk_cases
from kvconform.jsonfiles import ScenarioError
from kvconform.protocol import Capability
from kvconform.resources import shipped
from kvconform.scenario.loading import as_case, read_scenario
from kvconform.sim.case import Case


@cache
def catalog() -> list[Case]:
    """Return every case, including those of `--thorough`, in a fixed order."""
    written = [case for story in stories() for case in story.cases()]
    folder = shipped("golden/scenarios")
    golden = [_golden_case(path) for path in sorted(folder.glob("*.json"))]
    if not golden:
        raise ScenarioError(f"the golden scenarios are missing from {folder}")
    generated = [*parity_cases(written), *conditioned_cases(stories()), *walk_cases()]
    return [*written, *generated, *serving_cases(), *feature_cases(), *config_cases(), *golden]


@cache
def quick_cases() -> frozenset[str]:
    """Return the ids of `--quick`: the case that each fault names, unless that case is long."""
    return frozenset(json.loads(shipped("golden/quick.json").read_bytes()))


def _golden_case(path: Path) -> Case:
    case = load_case(path, f"golden[{path.stem}]")
    if Capability.PARTIAL_REUSE in case.needs:  # It has TensorRT-LLM's numbers, to the token.
        case = replace(case, traits={**case.traits, "hit_granularity": 1})
    return replace(case, has_fixed_pool=False, is_asked_for=False)


def load_case(path: Path, case_id: str | None = None) -> Case:
    """Read a scenario file as a case. A file that names a case of the catalog gives that case."""
    case_id = case_id or f"scenario[{path}]"
    try:
        scenario = read_scenario(path)
        if not scenario.case:
            return as_case(scenario, case_id)
        if found := [case for case in catalog() if case.id == scenario.case.id]:
            return replace(found[0], id=case_id, seed=scenario.case.seed)
        raise ScenarioError(f"case.id: the suite has no case {scenario.case.id!r}")
    except ScenarioError as error:
        raise ScenarioError(f"{path}: {error}") from None
