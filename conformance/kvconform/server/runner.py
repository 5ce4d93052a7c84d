"""Runs cases on a server, one after another."""

import traceback
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Literal

from kvconform.results import CaseResult, Finding, failure_outside_any_case
from kvconform.server.case import ServerCase
from kvconform.server.checks import Violation, violations_of
from kvconform.server.playing import is_serving, size_of
from kvconform.server.scenario import Request, document_of
from kvconform.server.shrinking import Failure, recurrence, shrink
from kvconform.server.subject import Server

Diagnosis = Literal["none", "repeat", "shrink"]
"""What to do with a failure: nothing, count how often it recurs, or shrink it and then count."""

_SECONDS_TO_SHRINK = 15
_SECONDS_TO_REPEAT = 5
_SHRUNK_FOR_A_CLAUSE = 3
"""How many failures of one clause are shrunk. A report shows only the shortest of them in full."""


class Runner:
    def __init__(self, server: Server, seed: int) -> None:
        self._server, self._seed = server, seed
        self._failures: Counter[str] = Counter()
        self._stopped_in: str | None = None
        """The case after which the server has served nothing."""

    def check_after_calibration(self) -> list[CaseResult]:
        """Return a failure if calibration has stopped the server, so that no case is blamed."""
        if not self._has_stopped("calibration"):
            return []
        message = (
            "The server has served lone, cold requests, and has stopped during the rest of "
            "calibration: a stream, several choices, and prompts that extend or fork another."
        )
        return [failure_outside_any_case(Finding("SERVE-2", message), "the server has stopped")]

    def run(self, case: ServerCase, diagnosis: Diagnosis) -> CaseResult:
        traits = self._server.traits
        result = CaseResult(case.id, case.clauses, case.profile, "passed", traits=traits)
        try:
            return self._outcome(case, result, diagnosis)
        except Exception:
            reason = f"a fault of the suite:\n{traceback.format_exc()}"
            return replace(result, outcome="error", reason=reason)

    def _outcome(self, case: ServerCase, result: CaseResult, diagnosis: Diagnosis) -> CaseResult:
        for requests in case.scenarios(self._server, self._seed):
            if reason := why_unsupported(self._server, case, requests):
                return replace(result, outcome="unsupported", reason=reason)
            if self._stopped_in:
                reason = f"the server has served nothing since {self._stopped_in}"
                return replace(result, outcome="cut_short", reason=reason)
            if violations := violations_of(self._server, requests):
                return self._failed(result, requests, violations, diagnosis)
        return result

    def _failed(
        self,
        result: CaseResult,
        requests: list[Request],
        found: list[Violation],
        diagnosis: Diagnosis,
    ) -> CaseResult:
        failure = Failure(requests, found[0])
        details: dict[str, str] = {}
        clause = failure.violation.finding.clause
        if not self._has_stopped(result.id) and diagnosis != "none":
            replay = partial(self._replay, result.id, clause)
            self._failures[clause] += 1
            if diagnosis == "shrink" and self._failures[clause] <= _SHRUNK_FOR_A_CLAUSE:
                failure = shrink(failure, replay, _SECONDS_TO_SHRINK)
            details["came again"] = recurrence(failure, replay, _SECONDS_TO_REPEAT)

        # Timing decides which request meets a bug, so a baseline records only the clauses.
        symptoms = list(dict.fromkeys(violation.finding.clause for violation in found))
        if self._stopped_in:
            symptoms.append(f"{clause} (the server has stopped)")
            details["came again"] = "not tried, as the server has stopped serving"
        finding = failure.violation.finding
        return replace(
            result,
            outcome="failed",
            findings=(replace(finding, details=finding.details | details),),
            symptoms=tuple(symptoms),
            scenario=document_of(failure.requests),
        )

    def _replay(self, case: str, clause: str, requests: list[Request]) -> Violation | None:
        if self._stopped_in or max(map(size_of, requests)) > self._server.longest:
            return None
        found = violations_of(self._server, requests)
        if found and self._has_stopped(case):
            return None
        return next((violation for violation in found if violation.finding.clause == clause), None)

    def _has_stopped(self, case: str) -> bool:
        """Probe the server, and if it has stopped, record that it did so in this case."""
        if not is_serving(self._server):
            self._stopped_in = case
        return self._stopped_in is not None


def why_unsupported(server: Server, case: ServerCase, requests: list[Request]) -> str:
    needs = case.needs.union(*(request.needs for request in requests))
    if missing := needs - server.features:
        return f"needs {', '.join(sorted(missing))}"
    if max(map(size_of, requests)) > server.longest:
        return "needs a longer context"
    return ""
