"""Loads the adapter once, and runs cases on it, each within its time limit."""

import gc
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace

from kvconform.diagnose.reproduction import run_and_reproduce
from kvconform.driver.config import Subject
from kvconform.driver.declarations import declaration_of
from kvconform.driver.errors import NoVerdict, Violation
from kvconform.driver.threads import thread_errors
from kvconform.fuzz.exploration import SLICE_SECONDS, is_exploration
from kvconform.gate.arguments import Arguments
from kvconform.gate.messages import Ended, Failing, Finished, Loaded
from kvconform.loading import load_implementation
from kvconform.process import client
from kvconform.results import OUTSIDE_ANY_CASE, CaseResult, failure_outside_any_case
from kvconform.runner import run_case, symptoms_of
from kvconform.sim.case import Case
from kvconform.suite.line_coverage import LineCoverage

Deadline = Callable[[float], AbstractContextManager[object]]


class Harness:
    def __init__(self, arguments: Arguments, deadline: Deadline = nullcontext) -> None:
        """Raises `LoadError`."""
        self._arguments, self._deadline = arguments, deadline
        self._until_the_end = ExitStack()
        self._stray_errors = self._until_the_end.enter_context(thread_errors())
        """The errors that the backend's threads raise while no case runs."""
        with deadline(arguments.load_timeout):
            self._coverage = LineCoverage(arguments.covered) if arguments.covered else None
            implementation = load_implementation(arguments.impl)
            declared = declaration_of(implementation, arguments.options)
        self.subject = Subject(
            implementation, declared, arguments.options, arguments.device, arguments.seed
        )
        self.loaded = Loaded(
            declared.name,
            declared.version,
            sorted(capability.value for capability in declared.capabilities),
            None if declared.block_sizes is None else sorted(declared.block_sizes),
            declared.warnings,
            declared.device,
            declared.connector,
        )
        gc.freeze()  # Collections need not walk the backend's modules and the catalog again.

    def run(self, case: Case, *, is_from_file: bool) -> Iterator[Failing | Finished]:
        result = self._run_and_reproduce(case, is_from_file=is_from_file)
        if result.outcome == "failed" and self._arguments.is_gated and not is_exploration(case.id):
            yield Failing(replace(result, symptoms=self._steady(result.symptoms)))
            with self._deadline(self._arguments.timeout * case.timeout_factor):
                symptoms = [*result.symptoms, *symptoms_of(case, self.subject)]
            result = replace(result, symptoms=self._steady(symptoms))
        yield Finished(result)

    def finish(self) -> Ended:
        errors = self._stray_errors
        if isinstance(implementation := self.subject.implementation, client.Implementation):
            try:
                implementation.finish(self._arguments.timeout)
            except Violation as violation:
                errors.append(violation)
        self._until_the_end.close()
        covered = self._coverage.stop() if self._coverage else {}
        return Ended(covered, [_outside_any_case(error) for error in errors])

    def _steady(self, symptoms: Sequence[str]) -> tuple[str, ...]:
        """Return the distinct symptoms, in a form that is the same in every run.

        With threads, timing decides which request meets a bug, so only the clauses are kept.
        """
        if self.subject.declaration.has_threads:
            symptoms = [symptom.partition(" ")[0] for symptom in symptoms]
        return tuple(dict.fromkeys(symptoms))

    def _run_and_reproduce(self, case: Case, *, is_from_file: bool) -> CaseResult:
        blames = bool(self.subject.declaration.connector)
        if is_from_file:
            result = self._run(case)
        else:
            result = run_and_reproduce(case, self._run, self._arguments.seed, blames=blames)
        # Traits are the adapter's own objects, and the controller must not import it to read them.
        return replace(result, traits=json.loads(json.dumps(result.traits, default=str)))

    def _run(self, case: Case) -> CaseResult:
        exploring = SLICE_SECONDS if case.is_random and self._arguments.fuzz else 0
        with self._deadline(self._arguments.timeout * case.timeout_factor + exploring):
            return run_case(case, self.subject)


def _outside_any_case(error: Violation | NoVerdict) -> CaseResult:
    if isinstance(error, Violation):
        return failure_outside_any_case(error.finding, error.gist)
    return CaseResult(OUTSIDE_ANY_CASE, (), "core", "error", reason=str(error))
