"""A baseline judges only its own subject, options and seed, and excuses only what it has seen."""

import json

import pytest

from kvconform.gate.baseline import write_baseline
from kvconform.gate.expectations import baseline_of
from kvconform.report.files import read_report
from kvconform.spec import CLAUSES

SALTS = "--case=near_scopes_share_only_when_equal[scopes=salt,block=4,partial=off]"
PLAIN = "--case=prefill_then_decode[block=4,chunk=whole,edge=0]"
GATED = "run", "--impl=mine", "--baseline=baseline.json"
ENTRY = {"case": "warm_walks[number=2]", "clause": "KV-1", "reason": "a day's debugging"}
CHANGES_SALTS = """
def admit(self, request):
    salt = request.scope.salt and request.scope.salt{}
    return super().admit(dataclasses.replace(request, scope=protocol.Scope(salt=salt)))
"""
RAISES = """
def admit(self, request):
    if request.id.startswith("first"):
        raise ValueError({})
    return super().admit(request)
"""


def save_baseline(project, **fields):
    path = project.folder / "baseline.json"
    path.write_text(json.dumps({"version": 1, "known_failures": [ENTRY], **fields}))
    return path


def record_baseline(project):
    """What `--update-baseline` would write of two cases, without its run of all the others."""
    project.command("run", "--impl=mine", SALTS, PLAIN, "--shard=1/1").expect(1)
    baseline = baseline_of(read_report(project.report_folder), None)
    write_baseline(baseline, project.folder / "baseline.json")


@pytest.mark.parametrize(
    ("recorded", "phrase"),
    [
        ({"impl": "theirs"}, "is for --impl=theirs, and this run is for --impl=mine"),
        ({"implementation": {"name": "theirs", "version": "1"}}, "is for 'theirs'"),
        (
            {"options": {"size": "2"}},
            "is for --impl-option=size=2, and this run is for the",
        ),
        ({"seed": 5}, "is for --seed=5, and this run is for --seed=0"),
    ],
    ids=["impl", "name", "options", "seed"],
)
def test_another_run_neither_uses_nor_updates_it(project, recorded, phrase):
    project.adapter()
    path = save_baseline(project, **recorded)
    before = path.read_bytes()
    assert project.command(*GATED, "--update-baseline").expect(2, phrase).outcomes == []
    assert path.read_bytes() == before


def test_forgotten_impl_does_not_pass_the_reference_in_its_place(project):
    forgotten = "run", "--baseline=kvconform-baseline.json", PLAIN
    project.shell("kvconform init mypkg").expect(0)
    project.command(*forgotten).expect(2, "is for --impl=mypkg")
    project.write("kvconform-baseline.json", '{"version": 1, "known_failures": []}')
    project.command(*forgotten).expect(2, "does not say whose baseline it is")


def test_option_without_a_value_takes_any_and_stays_so(project):
    project.adapter()
    save_baseline(project, options={"port": None})
    project.command(*GATED, PLAIN, "--impl-option=port=4321").expect(0)
    old = baseline_of(read_report(project.report_folder), None)
    new = baseline_of(
        read_report(project.report_folder), old.model_copy(update={"options": {"port": None}})
    )
    assert (old.options, new.options) == ({"port": "4321"}, {"port": None})
    assert (new.impl, new.seed) == ("mine", 0)


def test_walk_that_passes_under_another_seed_is_not_called_mended(project):
    project.adapter()
    save_baseline(project)
    ran = project.command(*GATED, f"--case={ENTRY['case']}", "--seed=1").expect(
        2, "records no seed"
    )
    assert "--update-baseline" not in ran.output


def test_known_failure_hides_no_bug_that_shows_later_in_its_case(project):
    """The case sends the salts "a" and "A" before "a ", so its first violation stays the same."""
    project.adapter(CHANGES_SALTS.format(".lower()"))
    record_baseline(project)
    project.command(*GATED, SALTS, PLAIN).expect(0, "1 known failure")
    project.adapter(CHANGES_SALTS.format(".lower().strip()"))
    ran = project.command(*GATED, SALTS, PLAIN).expect(1, "new symptoms: SCOPE-1 (first-6, hit 8)")
    assert [mismatch["kind"] for mismatch in ran.report["baseline"]["mismatches"]] == [
        "other_symptom"
    ]


def test_known_exception_may_change_its_values_and_not_its_words(project):
    project.adapter(RAISES.format("f'no room for {os.urandom(32)}, at /tmp/a'"))
    record_baseline(project)
    project.adapter("\n\n" + RAISES.format("f'no room for {os.urandom(32)}, at /tmp/b'"))
    project.command(*GATED, SALTS, PLAIN).expect(0, "1 known failure")
    project.adapter(RAISES.format("'double free'"))
    project.command(*GATED, SALTS, PLAIN).expect(1, "new symptoms: CALL-1 (admit raised ValueError")


def test_with_threads_a_symptom_is_its_clause(project):
    project.adapter(CHANGES_SALTS.format(".lower()"), declares="has_threads=True")
    ran = project.command("run", "--impl=mine", SALTS, "--shard=1/1").expect(1)
    symptoms = ran.report["cases"][0]["symptoms"]
    assert symptoms[0] == "SCOPE-1"
    assert set(symptoms) <= CLAUSES.keys()


def test_death_in_the_search_for_more_symptoms_keeps_the_finding(project):
    dies = "\n    if request.id == 'first-7': os._exit(9)\n    salt ="
    project.adapter(CHANGES_SALTS.format(".lower()").replace("\n    salt =", dies))
    ran = project.command("run", "--impl=mine", SALTS, PLAIN, "--shard=1/1")
    ran.expect(1, "FAILED SCOPE-1")
    (failed,) = [case for case in ran.report["cases"] if case["outcome"] == "failed"]
    assert failed["symptoms"] == ["SCOPE-1 (first-5, hit 8)", "CALL-1 (exited with status 9)"]
