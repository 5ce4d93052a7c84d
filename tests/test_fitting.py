"""Cases fit themselves to a backend's block sizes and spare pages."""

from dataclasses import replace

import pytest

from kvconform.cases.llm_args.parser import ParserCase
from kvconform.catalog import catalog
from kvconform.driver.config import Subject
from kvconform.faults import VARIANTS
from kvconform.runner import run_case

PLAIN, HOLDING = VARIANTS["unbroken"], VARIANTS["holds-spare-pages"]
CASES = [
    c
    for c in catalog()
    if not (c.is_thorough or isinstance(c, ParserCase)) and c.timeout_factor == 1
]


def script_of(case):
    return case.id.partition("[")[0]


def scripts_at(block):
    declared = replace(PLAIN.declare({}), block_sizes=[block])
    fitted = (case.fit(declared) if case.fit else case for case in CASES)
    return {script_of(case) for case in fitted if case.config.block == block} - {"golden"}


def assert_passes_a_sample(subject, stride):
    results = [run_case(case, subject) for case in CASES[::stride]]
    assert [r for r in results if r.outcome in ("failed", "error")] == []
    assert sum(r.outcome == "passed" for r in results) > 0.8 * len(results)


@pytest.mark.parametrize("block", [8, 24, 64, 256])
@pytest.mark.in_turns(4)
def test_one_odd_block_size_runs_every_story(block):
    assert scripts_at(block) == scripts_at(16) == {*map(script_of, CASES)} - {"golden"}
    assert_passes_a_sample(Subject(PLAIN, replace(PLAIN.declare({}), block_sizes=[block])), 41)


@pytest.mark.parametrize("block", [1, 2])
def test_short_blocks_run_most_stories(block):
    declared = replace(PLAIN.declare({}), block_sizes=[block])
    results = [run_case(case, Subject(PLAIN, declared)) for case in CASES[::41]]
    assert [r for r in results if r.outcome in ("failed", "error")] == []
    assert sum(r.outcome == "passed" for r in results) > 0.6 * len(results)


@pytest.mark.parametrize("sizes", [[1], [2], [1, 2], [1, 16]])
def test_every_row_of_conditions_gets_a_declared_block_size(sizes):
    declared = replace(PLAIN.declare({}), block_sizes=sizes)
    rows = [case for case in CASES if script_of(case) == "under_conditions"]
    assert {row.fit(declared).config.block for row in rows} <= set(sizes)


@pytest.mark.parametrize("spare", [1, 2, 16])
@pytest.mark.parametrize("are_held", [False, True])
@pytest.mark.in_turns(6)
def test_spare_pages_pass_whether_or_not_they_are_held(spare, are_held):
    traits = {"spare_pages": spare}
    manager = type("Manager", (HOLDING.manager,), {"declares": traits})
    variant = replace(HOLDING, manager=manager) if are_held else PLAIN
    assert_passes_a_sample(Subject(variant, variant.declare({}), traits=traits), 23)


def test_a_scenario_may_have_a_window_of_one(project):
    story = project.scenario(layers=[{"kind": "window", "window": 1}])
    project.command("replay", story).expect(0)
