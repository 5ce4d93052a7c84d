"""Gives each failure a scenario that has been seen to reproduce it."""

from collections.abc import Callable
from dataclasses import replace

from kvconform.engine.case import Case
from kvconform.engine.recording import Document
from kvconform.fuzz.shrinking import shrink
from kvconform.results import CaseResult
from kvconform.scenario.loading import ScenarioError, as_case, validate


def run_and_reproduce(case: Case, run: Callable[[Case], CaseResult], seed: int) -> CaseResult:
    result = run(case)
    if result.outcome != "failed":
        return result
    clause = result.findings[0].clause

    def replay(scenario: Document) -> CaseResult | None:
        try:
            again = run(as_case(validate(scenario), case.id))
        except ScenarioError:
            return None
        return again if again.outcome == "failed" and again.findings[0].clause == clause else None

    scenario = result.scenario
    if scenario is None or not (case.is_random or replay(scenario)):
        # What failed is the case's own expectation, which the steps alone do not carry.
        scenario = by_reference(case.id, seed) | (scenario or {})
    elif case.is_random:
        scenario = shrink(scenario, lambda smaller: replay(smaller) is not None)
        result = replay(scenario) or result
        result = replace(result, clauses=case.clauses, profile=case.profile)
    return replace(result, scenario={"version": 1, "clauses": [clause], **scenario})


def by_reference(case_id: str, seed: int) -> Document:
    """A scenario that runs one of the suite's cases."""
    return {"version": 1, "case": {"id": case_id, "seed": seed}, "steps": []}
