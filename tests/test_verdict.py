"""The verdict is the results held against the selection."""

import pytest

from kvconform.gate.arguments import Arguments
from kvconform.gate.messages import Died, Finished
from kvconform.gate.progress import Progress
from kvconform.gate.selection import select
from kvconform.gate.verdict import conclude
from kvconform.results import CaseResult
from kvconform.spec import CLAUSES

CORE_MUSTS = [c.id for c in CLAUSES.values() if (c.profile, c.level) == ("core", "MUST")]


def full_run(outcome_of):
    arguments = Arguments("mine")
    progress = Progress(arguments, select(arguments))
    for case in progress.selected.cases.values():
        if outcome := outcome_of(case):
            result = CaseResult(case.id, case.clauses, case.profile, outcome)
            progress.note(Finished(result))
    return progress


def test_only_core_is_required():
    report = conclude(full_run(lambda case: "passed" if case.profile == "core" else "unsupported"))
    assert (report.verdict, report.complete, report.selection.whole) == ("pass", True, True)


def test_a_missed_should_does_not_fail_the_run():
    assert conclude(full_run(lambda case: "advisory")).verdict == "pass"


@pytest.mark.parametrize("clause", CORE_MUSTS[-2:])
def test_a_core_must_with_no_case_run_is_no_pass(clause):
    report = conclude(full_run(lambda case: "unsupported" if clause in case.clauses else "passed"))
    assert report.verdict == "broken"
    assert clause in report.reason


def test_a_missing_result_is_no_pass():
    report = conclude(full_run(lambda case: None if case.profile == "reuse" else "passed"))
    assert (report.verdict, report.complete) == ("broken", False)


def test_a_death_between_cases_is_no_pass():
    progress = full_run(lambda case: "passed")
    progress.note(Died(-11, "", ""))
    report = conclude(progress)
    assert report.verdict == "broken"
    assert "killed by signal 11" in report.reason


def test_a_time_out_names_the_limit_of_its_own_case():
    progress = full_run(lambda case: None)
    slow = next(case for case in progress.selected.cases.values() if case.timeout_factor == 20)
    progress.note(Died(1, "Timeout (0:10:00)!", "", slow.id))
    assert "after 600 s" in progress.results[slow.id].findings[0].message


def test_a_run_in_which_only_the_parser_passed_has_no_verdict():
    progress = full_run(lambda case: "passed" if case.profile == "config" else "known_failure")
    report = conclude(progress)
    assert report.verdict == "broken"
    assert "No case has passed" in report.reason


@pytest.mark.parametrize(("excused", "is_little"), [(1, False), (30, True)])
def test_the_verdict_says_when_wide_traits_have_required_little(excused, is_little):
    progress = full_run(lambda case: "passed")
    progress.hits.update(judged=100, exact=90)
    progress.allowances.update(retention=excused)
    assert conclude(progress).requires_little is is_little
