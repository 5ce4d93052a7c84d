"""The loop's log is a scenario, and every failure of a manager has one that reproduces it."""

import json
from dataclasses import replace
from functools import partial

import jsonschema
import pytest

from kvconform.catalog import catalog, load_case
from kvconform.diagnose.reproduction import run_and_reproduce
from kvconform.driver.config import Subject
from kvconform.faults import FAULTS, VARIANTS
from kvconform.protocol import Capability
from kvconform.runner import run_case
from kvconform.scenario.format import json_schema
from kvconform.spec import CLAUSES

CASES = {case.id: case for case in catalog()}
SCHEMA = jsonschema.Draft202012Validator(json_schema())


def runner(implementation, lacks=()):
    declared = implementation.declare({})
    declared = replace(declared, capabilities=set(declared.capabilities) - set(lacks))
    return partial(run_case, subject=Subject(implementation, declared))


def scenario_of(name, **options):
    fault = FAULTS[name]
    return run_and_reproduce(CASES[fault.case], runner(fault, **options), seed=0).scenario


@pytest.fixture
def saved(tmp_path):
    def save(document):
        (path := tmp_path / "failure.json").write_text(json.dumps(document))
        return load_case(path)

    return save


SLOW_TO_SHRINK = {
    "children-are-capped",
    "hit-renews-every-state",
    "turns-are-walked-by-recursion",
    "keys-have-32-bits",
}


@pytest.mark.parametrize(
    "name",
    [n for n, f in FAULTS.items() if CLAUSES[f.clause].level == "MUST" and n not in SLOW_TO_SHRINK],
)
@pytest.mark.in_turns(4)
def test_a_fault_has_a_scenario_that_fails_it_alone(name, saved):
    fault, scenario = FAULTS[name], scenario_of(name)
    SCHEMA.validate(json.loads(json.dumps(scenario)))
    assert runner(fault)(saved(scenario)).findings[0].clause == fault.clause
    assert runner(fault.base)(saved(scenario)).outcome == "passed"


ACROSS_PROCESSES = {"store-keys-differ-by-process"}
"""Steps cannot start a process, so the scenario names its case."""


@pytest.mark.parametrize(
    "name",
    [n for n, f in FAULTS.items() if f.clause.startswith("STORE") and n not in ACROSS_PROCESSES],
)
def test_failure_of_a_store_is_written_as_steps(name):
    scenario = scenario_of(name)
    assert scenario["store"]
    assert "case" not in scenario
    assert {step.get("manager") for step in scenario["steps"]} >= scenario.get(
        "managers", {}
    ).keys()


@pytest.mark.parametrize("last", ["step", "reserve"])
def test_failure_inside_reserve_replays_without_running_ahead(saved, last):
    """The first release wrote a step that failed inside `reserve` as a `reserve` operation."""
    name, lacks = "drafts-count-twice", [Capability.RUN_AHEAD]
    scenario = scenario_of(name, lacks=lacks)
    assert scenario["steps"][-1]["op"] == "step"
    scenario["steps"][-1]["op"] = last
    assert runner(FAULTS[name], lacks)(saved(scenario)).findings[0].clause == "PAGE-2"


def test_request_is_aborted_with_drafts_pending(saved):
    steps = [
        {"op": "admit", "request": "a", "tokens": [[0, 6]]},
        {"op": "prefill", "request": "a"},
        {"op": "append", "sampled": {"a": 6}},
        {"op": "propose", "request": "a", "tokens": [[7, 10]]},
        {"op": "step", "wanted": {"a": 4}},
        {"op": "abort", "request": "a"},
        {"op": "probe", "tokens": [[0, 10]], "expect": {"matched": {"max": 7}}},
    ]
    llm_args = {"kv_cache_config": {"tokens_per_block": 4}}
    case = saved({"version": 1, "llm_args": llm_args, "max_drafts": 3, "steps": steps})
    assert runner(VARIANTS["unbroken"])(case).outcome == "passed"
    assert runner(FAULTS["pending-drafts-are-committed-at-release"])(case).outcome == "failed"
