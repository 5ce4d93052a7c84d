"""The random walks are well aimed and repeatable, and each failure becomes a short scenario."""

import json
from dataclasses import replace
from math import comb, factorial
from pathlib import Path

import jsonschema
import pytest

from kvconform.cases.interleavings import orders
from kvconform.catalog import load_case
from kvconform.driver.config import Subject
from kvconform.faults import FAULTS, VARIANTS
from kvconform.faults.registry import WITH_TENSORS
from kvconform.faults.slow_store import LOADS_SLOWLY
from kvconform.fuzz import walks
from kvconform.fuzz.exploration import exploration_cases, explore
from kvconform.ops.stable_random import StableRandom
from kvconform.results import Notes
from kvconform.runner import run_case
from kvconform.scenario.format import json_schema

CORNERS = Path(__file__).parent / "corners"


def subject_of(implementation):
    return Subject(implementation, implementation.declare({}))


def test_walks_are_the_same_every_time():
    first, second = Notes(situations=[]), Notes(situations=[])
    for notes in first, second:
        for case in list(walks.walk_cases())[28:36]:
            assert run_case(case, subject_of(VARIANTS["unbroken"]), notes).outcome == "passed"
    assert first.hits["judged"]
    assert first == second


def test_choices_follow_pythons_guaranteed_sequence():
    # random.Random(0).random() begins 0.844..., 0.757..., 0.420...
    random = StableRandom(0)
    assert [random.below(1000) for _ in range(3)] == [844, 757, 420]


@pytest.mark.parametrize(
    ("requests", "steps", "count"), [(2, 4, comb(8, 4) // 2), (3, 3, factorial(9) // 6**4)]
)
def test_every_interleaving_is_enumerated_once(requests, steps, count):
    found = list(orders([steps] * requests, steps))
    assert len(found) == len(set(found)) == count


def test_exploration_runs_on_a_connector_with_threads():
    declared = replace(LOADS_SLOWLY.declare({}), has_threads=True)
    case = next(exploration_cases(seconds=1, workers=1))
    assert run_case(case, Subject(LOADS_SLOWLY, declared)).outcome == "passed"


def test_exploration_passes_the_reference_and_catches_a_fault():
    assert list(explore(subject_of(VARIANTS["unbroken"]), 0, 3)) == []
    assert any(explore(subject_of(FAULTS["never-hits"]), 0, 20))


@pytest.mark.parametrize(
    ("fault", "selection", "by_reference"),
    [
        ("C1", ["--case=random_walks[about=reuse,block=4]"], False),
        ("C1", [f"--case={FAULTS['C1'].case}"], False),
        ("E2", [f"--case={FAULTS['E2'].case}"], True),
        ("never-hits", ["--fuzz=8", "--case=exploration", "-x"], False),
    ],
)
def test_failure_is_written_as_a_scenario_that_replays(project, fault, selection, by_reference):
    broken = f"--impl=kvconform.faults:{fault}"
    ran = project.command("run", broken, *selection).expect(1, "scenario")
    case = next(case for case in ran.report["cases"] if case["outcome"] == "failed")
    scenario = json.loads((project.report_folder / case["scenario"]).read_text())
    jsonschema.validate(scenario, json_schema())
    assert ("case" in scenario) is by_reference
    assert by_reference or len(scenario["steps"]) <= 20
    project.write("failure.json", json.dumps(scenario))
    project.command("replay", "failure.json", broken).expect(1, case["findings"][0]["clause"])
    project.command("replay", "failure.json", "--impl-option=memory=listed").expect(0)
    assert list(project.report_folder.glob("scenarios/*")) == []


@pytest.mark.parametrize(
    "arguments", [["--fuzz=0"], ["--fuzz=5", "--baseline=b.json", "--update-baseline"]]
)
def test_fuzzing_is_no_part_of_a_gate(project, arguments):
    project.command("run", *arguments).expect(2, "--fuzz")


@pytest.mark.parametrize("path", sorted(CORNERS.glob("*.json")), ids=lambda path: path.stem)
def test_reference_and_model_agree_in_corners_that_only_long_fuzzing_reaches(path):
    case = load_case(path)
    reference = WITH_TENSORS if case.config.store else VARIANTS["unbroken"]
    assert run_case(case, subject_of(reference)).outcome == "passed"


@pytest.mark.parametrize("path", sorted(CORNERS.glob("*/*.json")), ids=lambda path: path.stem)
def test_variant_passes_the_corners_in_the_folder_of_its_name(path):
    assert run_case(load_case(path), subject_of(VARIANTS[path.parent.name])).outcome == "passed"
