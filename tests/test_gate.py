"""`--baseline`, `--update-baseline` and `--require`, through the real command."""

import json
from pathlib import Path

import jsonschema
import pytest

from kvconform.catalog import catalog
from kvconform.gate.baseline import index_cases
from kvconform.gate.expectations import Gate
from kvconform.results import CaseResult, Finding

SCHEMAS = Path(__file__).parents[1] / "schemas"
ON_ALICE = (
    "def admit(self, request): return {} if request.id == 'alice' else super().admit(request)"
)
RAISES = ON_ALICE.format("int('no room')")
HANGS = ON_ALICE.format("time.sleep(60)")
WITHOUT_ALICE = "every_victim_runs_to_its_end[block=4,count=2,shared=off]"
GATED = ("run", "--impl=mine", "--baseline=baseline.json")
CORE = [
    case
    for case in catalog()
    if case.profile == "core" and case.config.block == 4 and not case.is_thorough
]
FIRST, SECOND, THIRD = (case.id for case in CORE[:3])


def only(*cases):
    return [f"--case={case}" for case in cases]


def entry(case, clause="CALL-1", reason="no room yet"):
    return {"case": case, "clause": clause, "reason": reason}


def save_baseline(project, *entries, **fields):
    path = project.folder / "baseline.json"
    path.write_text(json.dumps({"version": 1, "known_failures": entries, **fields}))
    return path


def kinds(ran):
    return [mismatch["kind"] for mismatch in ran.report["baseline"]["mismatches"]]


def fits(document, schema):
    jsonschema.validate(document, json.loads((SCHEMAS / f"{schema}.schema.json").read_text()))


def test_listed_failures_pass_as_known_even_with_exit_first(project):
    project.adapter(RAISES)
    save_baseline(project, entry(FIRST), entry(SECOND), entry(THIRD))
    ran = project.command(*GATED, "-x", *only(FIRST, SECOND, WITHOUT_ALICE))
    ran.expect(
        0, "KNOWN FAILURE CALL-1: no room yet", "2 known failures", "3 cases without symptoms"
    )
    assert ran.outcomes == ["known_failure", "known_failure", "passed"]
    assert "FAILED" not in ran.output
    fits(ran.report, "report")


def test_listed_time_outs_do_not_cut_the_run_short(project):
    project.adapter(HANGS)
    cases = [case.id for case in CORE[:4]]
    save_baseline(project, *map(entry, cases))
    ran = project.command(*GATED, "--timeout=0.5", *only(*cases, WITHOUT_ALICE)).expect(0)
    assert ran.outcomes == ["known_failure"] * 4 + ["passed"]


def test_known_failures_alone_give_no_verdict(project):
    project.adapter(RAISES)
    save_baseline(project, entry(FIRST))
    project.command(*GATED, *only(FIRST)).expect(2, "No case has passed")


def test_other_failures_fail_and_those_in_new_cases_say_so(project):
    project.adapter(RAISES)
    save_baseline(project, entry(FIRST, "KV-1"), suite_cases=index_cases([FIRST, SECOND]))
    ran = project.command(*GATED, *only(FIRST, SECOND, THIRD))
    ran.expect(1, "listed under KV-1, but now violates CALL-1", "new since the baseline")
    assert ran.outcomes == ["failed"] * 3
    assert [case["id"] for case in ran.report["cases"] if case.get("new")] == [THIRD]
    assert kinds(ran) == ["other_clause"]


def test_an_entry_that_passes_or_cannot_run_and_a_dropped_declaration_each_fail(project):
    project.adapter(declares="capabilities=set(), block_sizes={4}")
    reuse = next(case.id for case in catalog() if case.profile == "reuse")
    save_baseline(project, entry(FIRST), entry(reuse), capabilities=["salt"], block_sizes=[4, 16])
    ran = project.command(*GATED, *only(FIRST, reuse))
    ran.expect(1, "now passes", "capability salt is no longer", "block size 16 is no longer")
    assert kinds(ran) == ["now_passes", "not_run", "dropped", "dropped"]
    assert "failed" not in ran.outcomes


def test_an_update_keeps_reasons_and_gives_a_baseline_that_passes(project):
    project.adapter(RAISES, declares="capabilities=set(), block_sizes={4}")
    path = save_baseline(project, entry(FIRST, reason="café"), entry("renamed"))
    project.command(*GATED, "--update-baseline").expect(
        0, "Wrote", "no such case", "an empty `reason`"
    )
    written = json.loads(path.read_bytes())
    fits(written, "baseline")
    reasons = {known["case"]: known["reason"] for known in written["known_failures"]}
    assert (reasons[FIRST], reasons[SECOND], "renamed" in reasons) == ("café", "", False)
    assert (written["block_sizes"], written["traits"]["eviction"]) == ([4], ["lru"])

    written["known_failures"].append(entry("renamed"))
    written["traits"]["eviction"] = ["unspecified"]
    path.write_text(json.dumps(written))
    ran = project.command(*GATED).expect(1, "trait eviction=unspecified is no longer")
    assert kinds(ran) == ["no_such_case", "dropped"]
    assert "failed" not in ran.outcomes


@pytest.mark.parametrize(
    ("manager", "arguments", "phrase"),
    [
        ("pass", ["--profile=core"], "needs a run of every case"),
        ("pass", ["-x"], "needs a run of every case"),
        ("def (", [], "was not updated"),
        (HANGS, ["--timeout=0.2"], "3 cases timed out"),
    ],
    ids=["selection", "exit-first", "no-adapter", "cut-short"],
)
def test_no_update_from_a_partial_or_broken_run(project, manager, arguments, phrase):
    project.adapter(manager)
    path = save_baseline(project, entry(FIRST))
    before = path.read_bytes()
    project.command(*GATED, "--update-baseline", *arguments).expect(2, phrase)
    assert path.read_bytes() == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_saved_on_windows(project, encoding):
    project.adapter(RAISES)
    document = {"version": 1, "known_failures": [entry(FIRST, reason="café")]}
    text = json.dumps(document, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (project.folder / "baseline.json").write_bytes(text.encode(encoding))
    ran = project.command(*GATED, *only(FIRST, WITHOUT_ALICE)).expect(0)
    assert ran.report["cases"][0]["reason"] == "café"


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b'{"version": 1,', "not valid JSON"),
        (b'{"version": 2}', "reads version 1, not 2"),
        (b'{"version": 1, "version": 1}', "appears twice"),
        (b'{"version": 1, "known_failures": [{"case": "a"}]}', "known_failures[0].clause"),
        (b'{"reason": "caf\xe9"}', "Save it as UTF-8"),
        (json.dumps({"version": 1, "known_failures": [entry("a")] * 2}).encode(), "listed twice"),
    ],
)
def test_a_bad_baseline_is_explained_and_never_overwritten(project, content, phrase):
    path = project.folder / "baseline.json"
    path.write_bytes(content)
    project.command(*GATED, "--update-baseline").expect(2, "baseline.json", phrase)
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("argument", "phrase"),
    [
        ("--baseline=missing.json", "--update-baseline creates it"),
        ("--update-baseline", "needs --baseline"),
        ("--require=resue", "The nearest is 'reuse'"),
    ],
)
def test_bad_arguments(project, argument, phrase):
    assert project.command("run", argument).expect(2, phrase).outcomes == []


def test_require_fails_the_unsupported_cases_of_its_profile_alone(project):
    project.adapter(declares="capabilities=set()")
    cases = [next(c.id for c in catalog() if c.profile == name) for name in ("reuse", "hybrid")]
    required = ["--require=reuse", "--require=tiers"]
    ran = project.command("run", "--impl=mine", *required, *only(FIRST, *cases))
    ran.expect(1, "--require=reuse, but the case needs", "--require=tiers checked nothing")
    outcomes = {case["profile"]: case["outcome"] for case in ran.report["cases"]}
    assert outcomes == {"core": "passed", "reuse": "failed", "hybrid": "unsupported"}


def test_a_required_case_is_not_said_to_violate_its_advisory():
    advisory = Finding("EVICT-4", "met before the case proved unsupported")
    result = CaseResult("case", ("KV-1",), "reuse", "unsupported", (advisory,), "needs a trait")
    gated = Gate(required=["reuse"]).apply(result)
    assert (gated.outcome, gated.findings) == ("failed", ())
