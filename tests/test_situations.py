"""The default run's cases reach what they exist for, as the events on the reference show."""

import json
from collections import defaultdict
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pytest

from covering import pairs_of, wanted_pairs
from kvconform.cases import stories
from kvconform.cases.conditions import conditioned_cases, rows
from kvconform.cases.registry import REACHES
from kvconform.catalog import catalog
from kvconform.gate.subjects import load_subject
from kvconform.results import Notes
from kvconform.runner import run_case
from kvref.settings import _CACHE_FIELDS
from steps import recording

CASES = [case for case in catalog() if not case.is_thorough and case.profile != "config"]


def each(situation, others, reason):
    return {tuple(sorted((situation, other))): reason for other in others}


NEVER_TOGETHER = {
    **each(
        "hit through a store",
        ["load", "asynchronous load", "failed load", "save"],
        "A manager has one connector: its own store, or the scripted one.",
    ),
    **each(
        "hit on a reply",
        ["record released", "conversation closed"],
        "Under `per_conversation` the reference commits no reply.",
    ),
}


@pytest.fixture(scope="module")
def whole_run():
    """Each case's notes, and a digest of its steps.

    Variants run the cases that need a trait which the reference lacks.
    """
    reference = load_subject("kvref")
    variants = {
        "first_state_is_zeros": load_subject("kvconform.faults:clears-states"),
        "one_new_block_costs": load_subject("kvconform.faults:declares-little"),
        "scheduler_finishes_more_work": load_subject("kvconform.faults:preempts"),
    }
    notes, steps, outcomes = {}, {}, {}
    for case in CASES:
        notes[case.id] = Notes(situations=[])
        with recording() as record:
            subject = next((v for name, v in variants.items() if name in case.id), reference)
            result = run_case(case, subject, notes[case.id])
        steps[case.id], outcomes[case.id] = record.digest, result.outcome
    assert {name: x for name, x in outcomes.items() if x not in ("passed", "cut_short")} == {}
    return notes, steps


UNPAIRED = {"cancelled transfer", "damaged store", "fork", "tree of drafts", "new weights"}
"""Situations that their own stories must reach, but that need not meet every other one."""


def reached(shown):
    return {name for name, is_shown in shown.items() if is_shown}


def test_every_story_names_what_it_reaches():
    assert {story.script.__name__ for story in stories()} == {*filter(REACHES.get, REACHES)}


def test_situations_are_reached(whole_run):
    """One test, so that the cases run once however the tests are dealt out."""
    notes, steps = whole_run
    assert stories_that_fall_short(notes) == {}
    assert pairs_not_reached(notes) == NEVER_TOGETHER.keys()
    cut_short = [name for name in notes if notes[name].cut_short]
    assert all(name.startswith("under_conditions") for name in cut_short)
    assert len(cut_short) <= 10
    assert cases_with_other_steps_than_in_a_release(steps) == []


def cases_with_other_steps_than_in_a_release(steps):
    files = sorted(Path(__file__).parent.glob("releases/*/steps.json"))
    assert files
    released = [item for file in files for item in json.loads(file.read_text()).items()]
    return [name for name, digest in released if steps.get(name) != digest]


def test_a_story_can_gain_a_value_and_leave_its_rows_alone():
    def configs(all_stories):
        return [case.script.args[0].script.keywords for case in conditioned_cases(all_stories)]

    def with_more(story):
        axes = {name: [*values, None] for name, values in story.axes.items() if name == "edge"}
        return replace(story, parameters={**story.parameters, **axes})

    assert configs(list(map(with_more, stories()))) == configs(stories())


def stories_that_fall_short(notes):
    """The situations that a script does not reach, for each value of each of its axes."""
    by_value = defaultdict(set)
    for name in notes:
        script, _, values = name.removesuffix("]").partition("[")
        for value in values.split(",") if script in REACHES else ():
            by_value[script, value].update(*map(reached, notes[name].situations))
    missing = {key: {*REACHES[key[0]]} - found for key, found in by_value.items()}
    return {key: names for key, names in missing.items() if names}


def pairs_not_reached(notes):
    """The pairs of situations that never occur in the same manager."""
    managers = [
        {name: shown[name] for name in shown.keys() - UNPAIRED}
        for note in notes.values()
        for shown in note.situations
    ]
    together = {pair for shown in managers for pair in combinations(sorted(reached(shown)), 2)}
    return {*combinations(sorted(set().union(*managers)), 2)} - together


def test_the_array_has_every_possible_pair_of_conditions():
    assert wanted_pairs().difference(*map(pairs_of, rows())) == set()


def test_every_field_that_the_reference_acts_on_is_set_by_a_case():
    declared = load_subject("kvref").declaration
    configs = [(case.fit(declared) if case.fit else case).config for case in CASES]
    unset = {
        path for path in _CACHE_FIELDS.split() if all(c.setting(path) is None for c in configs)
    }
    # The runner gives each disk tier a folder. The others are former names.
    former_names = {"mamba_state_cache_interval", "secondary_offload_min_priority"}
    assert unset == {"disk_cache_path", *former_names}
