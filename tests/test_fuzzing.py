"""The random walks are well aimed and repeatable, and each failure becomes a short scenario."""

import json
from collections import Counter
from math import comb, factorial
from pathlib import Path

import jsonschema
import pytest

from kvconform.cases.interleavings import orders
from kvconform.engine.recording import compress
from kvconform.engine.runner import run_case
from kvconform.engine.sim import Sim
from kvconform.engine.subject import Subject
from kvconform.faults import FAULTS, VARIANTS
from kvconform.fuzz.dice import Dice
from kvconform.fuzz.machine import explore
from kvconform.fuzz.situations import SITUATIONS, watcher
from kvconform.fuzz.walks import walk_cases
from kvconform.scenario import json_schema, load_case
from kvconform.scenario.format import expand

CORNERS = Path(__file__).parent / "corners"


def subject_of(implementation):
    return Subject(implementation, implementation.declare({}))


def situations_of(cases):
    reached = Counter()
    for case in cases:
        with Sim(subject_of(VARIANTS["unbroken"]), case.config) as sim:
            case.script(sim, reached=reached)
    return reached


def test_default_walks_reach_every_named_situation():
    reached = situations_of(walk_cases())
    assert [name for name in SITUATIONS if not reached[name]] == []


def test_walks_are_the_same_every_time():
    cases = list(walk_cases())[-4:]
    assert situations_of(cases) == situations_of(cases)


def test_dice_follow_pythons_guaranteed_sequence():
    # random.Random(0).random() begins 0.844..., 0.757..., 0.420...
    dice = Dice(0)
    assert [dice.below(1000) for _ in range(3)] == [844, 757, 420]


@pytest.mark.parametrize(
    ("requests", "steps", "count"), [(2, 4, comb(8, 4) // 2), (3, 3, factorial(9) // 6**4)]
)
def test_every_interleaving_is_enumerated_once(requests, steps, count):
    found = list(orders([steps] * requests, steps))
    assert len(found) == len(set(found)) == count


@pytest.mark.parametrize("tokens", [[], [5], [1, 2], [1, 2, 3, 9, 9, 4, 5, 6, 7], [3, 2, 1]])
def test_ranges_lose_no_token(tokens):
    assert expand(compress(tokens)) == tokens


def test_state_machine_passes_the_reference_and_catches_a_fault():
    reached = Counter()
    sound = subject_of(VARIANTS["unbroken"])
    assert explore(sound, 0, 3, lambda sim: watcher(sim, reached)) == []
    assert reached["steps"]
    assert any(explore(subject_of(FAULTS["never-hits"]), seed, 2) for seed in range(10))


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
    assert run_case(load_case(path), subject_of(VARIANTS["unbroken"])).outcome == "passed"
