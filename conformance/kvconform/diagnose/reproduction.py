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
    """Run a case. A failure gets a scenario, and names any declaration that would avoid it.

    With `blames`, a connector is the subject, and the failure says instead who is at fault.
    """
    result = run(case)
    if result.outcome != "failed":
        return result
    result, smallest = _reproduce(case, result, run, seed)
    finding, *others = result.findings
    if blames:
        with suppress(ScenarioError):
            whose = {"at fault": at_fault(validate(result.scenario), run)}
            finding = replace(finding, details=finding.details | whose)
        return replace(result, findings=(finding, *others))
    is_long = case.timeout_factor > 1
    if is_long or not result.traits:
        return result
    for change in alternatives(finding.clause, result.traits):
        redeclared = run(replace(smallest, redeclare=change))
        if _is_avoided(redeclared, change):
            hint = f"{change} avoids this failure, if that is what the backend is meant to do"
            finding = replace(finding, details=finding.details | {"declaring": hint})
            return replace(result, findings=(finding, *others))
    return result


def _is_avoided(result: CaseResult, change: Change) -> bool:
    is_not_asked = result.outcome == "unsupported" and change.name in result.reason
    return is_not_asked or result.outcome in ("passed", "advisory")


def _reproduce(case: Case, result: CaseResult, run: Run, seed: int) -> tuple[CaseResult, Case]:
    """Return the result with a scenario that replays it, and the shortest case that fails."""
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
