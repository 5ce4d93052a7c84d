"""Gives a failure a scenario that is seen to reproduce it, and a hint at its cause."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from kvconform.diagnose.alternatives import Change, alternatives
from kvconform.diagnose.blame import at_fault
from kvconform.fuzz.shrinking import shrink
from kvconform.jsonfiles import ScenarioError
from kvconform.results import CaseResult
from kvconform.scenario.format import Scenario, by_reference
from kvconform.scenario.loading import as_case, validate
from kvconform.sim.case import Case

Run = Callable[[Case], CaseResult]


def run_and_reproduce(case: Case, run: Run, seed: int, *, blames: bool = False) -> CaseResult:
    """A failure gets a scenario, and names another declaration that would avoid it, if any.

    With `blames`, a connector is the subject, and the failure says whose it is instead.
    """
    if (result := run(case)).outcome != "failed":
        return result
    result, smallest = _reproduce(case, result, run, seed)
    finding, *others = result.findings
    if blames:
        with suppress(ScenarioError):
            whose = {"at fault": at_fault(validate(result.scenario), run)}
            finding = replace(finding, details=finding.details | whose)
        return replace(result, findings=(finding, *others))
    for change in alternatives(finding.clause, result.traits) if result.traits else ():
        if case.timeout_factor == 1 and _is_avoided(
            run(replace(smallest, redeclare=change)), change
        ):
            hint = f"{change} avoids this failure, if that is what the backend is meant to do"
            finding = replace(finding, details=finding.details | {"declaring": hint})
            return replace(result, findings=(finding, *others))
    return result


def _is_avoided(result: CaseResult, change: Change) -> bool:
    is_not_asked = result.outcome == "unsupported" and change.name in result.reason
    return is_not_asked or result.outcome in ("passed", "advisory")


def _reproduce(case: Case, result: CaseResult, run: Run, seed: int) -> tuple[CaseResult, Case]:
    """Also returns the case that fails with the fewest steps."""
    clause = result.findings[0].clause

    def replay(scenario: Scenario) -> CaseResult | None:
        again = run(as_case(scenario, case.id))
        return again if again.outcome == "failed" and again.findings[0].clause == clause else None

    try:
        scenario = validate(result.scenario)
    except ScenarioError:  # There is no log, or it passes the format's limits.
        scenario = None
    # Each attempt to shrink a transfer that never ends would wait for it.
    if scenario and case.is_random and clause != "STORE-5":
        scenario = shrink(scenario, lambda smaller: replay(smaller) is not None)
        of_case = {name: getattr(result, name) for name in ("clauses", "profile", "symptoms")}
        shrunk = replace(replay(scenario) or result, **of_case)
        return shrunk, as_case(scenario, case.id)
    if scenario and replay(scenario):
        return result, case
    # What failed is the case's own expectation, which the steps alone do not carry.
    named = by_reference(case.id, seed) | {"clauses": [clause]}
    logged = result.scenario if scenario else None
    return replace(result, scenario=named | (logged or {})), case
