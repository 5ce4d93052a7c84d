"""`--pdb`: runs a failed case again, and stops in the call on which it fails."""

import builtins
import pdb
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

from kvconform.driver.backend import QUERIES
from kvconform.driver.config import Subject
from kvconform.driver.errors import Violation
from kvconform.jsonfiles import ScenarioError
from kvconform.protocol import Declaration, Setup
from kvconform.results import CaseResult
from kvconform.runner import run_case
from kvconform.scenario.loading import as_case, validate
from kvconform.sim.case import Case
from kvconform.sim.loop import Failure

_TELLING_QUERIES = {"PAGE-1": {"slots"}, "CALL-2": QUERIES}
"""The queries that can themselves break each clause. Under any other clause a query only shows what
an earlier call has done, so the debugger stops in that call. A probe is always judged itself."""


def debug(case: Case, subject: Subject, result: CaseResult) -> None:
    case = _as_reported(case, result)
    finding = result.findings[0]
    details = (f"  {label}: {text}" for label, text in finding.details.items())
    print(f"{case.id}\n{finding.clause}: {finding.message}", *details, sep="\n")
    print("In the debugger, `manager` is the manager.")
    first = _Watched(subject.implementation)
    run_case(case, replace(subject, implementation=first))
    passed_over = QUERIES - {"probe"} - _TELLING_QUERIES.get(finding.clause, set())
    telling = [number for number, name in enumerate(first.calls) if name not in passed_over]
    if telling and not first.has_raised:
        print(f"It is about to run the last call before that, `{first.calls[telling[-1]]}`.")
        second = _Watched(subject.implementation, stop_at=telling[-1])
        run_case(case, replace(subject, implementation=second))


def _as_reported(case: Case, result: CaseResult) -> Case:
    """Return the case that the finding is about. For a random case, that is its shrunk scenario."""
    if case.is_random:
        with suppress(ScenarioError):
            scenario = validate(result.scenario)
            if not scenario.case:
                return as_case(scenario, case.id)
    return case


class _Watched:
    """Counts the calls on its managers, and stops at one of them or where one raises."""

    def __init__(self, implementation: Any, stop_at: int | None = None) -> None:
        self._implementation, self._stop_at = implementation, stop_at
        self.calls: list[str] = []
        self.has_raised = False

    def declare(self, options: Mapping[str, str]) -> Declaration:
        declared: Declaration = self._implementation.declare(options)
        return declared

    def create(self, setup: Setup) -> Any:
        return _Manager(self, self.call(self._implementation, "create", setup))

    def parse(self, llm_args: dict[str, Any]) -> Any:
        return self._implementation.parse(llm_args)

    def call(self, target: object, name: str, *arguments: object) -> Any:
        method = getattr(target, name)
        if isinstance(sys.exc_info()[1], Violation | Failure):  # The suite is only cleaning up.
            return method(*arguments)
        self.calls.append(name)
        debugger = _Debugger(nosigint=True)
        with patch.object(builtins, "manager", target, create=True):
            try:
                if len(self.calls) - 1 == self._stop_at:
                    return debugger.runcall(method, *arguments)
                return method(*arguments)
            except Exception as error:
                self.has_raised = True
                debugger.reset()
                debugger.interaction(None, error.__traceback__)
                raise
            finally:
                if debugger.has_quit:
                    raise KeyboardInterrupt


class _Manager:
    def __init__(self, watched: _Watched, manager: object) -> None:
        self._watched, self._manager = watched, manager

    def __getattr__(self, name: str) -> Callable[..., Any]:
        getattr(self._manager, name)
        return partial(self._watched.call, self._manager, name)


class _Debugger(pdb.Pdb):
    has_quit = False

    def set_quit(self) -> None:
        super().set_quit()
        self.has_quit = True
