"""Folds the workers' messages into results, and decides when a run stops early."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kvconform.gate.arguments import Arguments
from kvconform.gate.baseline import Baseline
from kvconform.gate.crash_report import Cause, cause_of
from kvconform.gate.expectations import Gate
from kvconform.gate.messages import (
    AtBreakpoint,
    Collected,
    Died,
    Ended,
    Failing,
    Finished,
    Loaded,
    LoadFailed,
    Message,
)
from kvconform.gate.ownership import other_subject
from kvconform.gate.selection import Selected
from kvconform.results import OUTSIDE_ANY_CASE, CaseResult, Finding, Lines, failure_outside_any_case

RETURNS_CLAUSE = "CALL-1"
MOST_TIMEOUTS = 3
MOST_DEATHS = 25
MOST_FAILED_CREATIONS = 12


class Progress:
    def __init__(
        self, arguments: Arguments, selected: Selected, baseline: Baseline | None = None
    ) -> None:
        self.arguments = arguments
        self.selected = selected
        self.gate = Gate(baseline, arguments.required)
        self.loaded: Loaded | None = None
        self.results: dict[str, CaseResult] = {}
        """The results as the workers gave them, before the baseline and `--require` are applied."""
        self.outputs: dict[str, str] = {}
        self.earlier_traits: list[dict[str, Any]] = []
        """The traits that merged shards saw. A report does not say in which case it saw each."""
        self.hits: Counter[str] = Counter()
        self.allowances: Counter[str] = Counter()
        self.problem: str | None = None
        """Why there can be no verdict."""
        self.stopped: str | None = None
        """Why a run that has already failed was cut short."""
        self.lines: dict[str, Lines] = {}
        self.wants_debugger = False
        self._failing: dict[str, Failing] = {}
        self._failed_creations = 0
        self._has_made_a_manager = False
        self._timeouts = 0
        self._deaths = 0

    @property
    def complete(self) -> bool:
        return 0 < len(self.results.keys() - {OUTSIDE_ANY_CASE}) == len(self.selected.cases)

    @property
    def is_cut_short(self) -> bool:
        return self.problem is not None or self.stopped is not None

    def remaining(self) -> list[str]:
        return [case for case in self.selected.cases if case not in self.results]

    def note(self, message: Message) -> None:
        match message:
            case Collected(cases):
                self._narrow_to(cases)
            case Loaded():
                self.loaded = message
                self.problem = self.problem or other_subject(self.gate.baseline, message.name)
            case LoadFailed(reason):
                self.problem = reason
            case Failing(result):
                self._failing[result.id] = message
            case Finished(result, output):
                # What the search for more symptoms has printed would only mislead.
                first_run = self._failing.pop(result.id, None)
                self._record(result, first_run.output if first_run else output)
            case Ended(files, outside, output):
                for result in outside:
                    self._record(result, output)
                for file, (statements, missed) in files.items():
                    earlier = self.lines[file].missed if file in self.lines else missed
                    self.lines[file] = Lines(statements, missed & earlier)
            case AtBreakpoint():
                self.wants_debugger = True
            case Died():
                self._bury(message)

    def _narrow_to(self, cases: Sequence[str]) -> None:
        count = len(self.selected.cases)
        self.selected = self.selected.only([*cases, *self.results])
        is_narrowed = len(self.selected.cases) < count
        if not self.selected.cases:
            self.problem = "pytest has collected no case. Give it --pyargs kvconform.suite."
        elif is_narrowed and (self.arguments.update_baseline or self.arguments.shard):
            self.problem = "pytest has left out cases, which a shard or a new baseline must not."

    def _record(self, result: CaseResult, output: str) -> None:
        if earlier := self.results.get(result.id):
            # Several things can go wrong outside any case. The first that is not known is shown.
            symptoms = tuple(dict.fromkeys([*earlier.symptoms, *result.symptoms]))
            if self.gate.apply(earlier).outcome != "known_failure":
                result, output = earlier, self.outputs[result.id]
            result = replace(result, symptoms=symptoms)
        self.results[result.id] = result
        self.outputs[result.id] = output
        self.hits.update(result.hits)
        self.allowances.update(result.allowances)
        if result.outcome == "error":
            self.problem = f"{result.reason}\n  in the case {result.id}"
        self._has_made_a_manager |= result.traits is not None
        if self.gate.apply(result).outcome == "failed":
            self._note_failure(result)

    def _note_failure(self, result: CaseResult) -> None:
        self._failed_creations += any(f.message.startswith("create ") for f in result.findings)
        if self.arguments.exit_first:
            self._stop("-x stops at the first failure")
        elif self._failed_creations >= MOST_FAILED_CREATIONS and not self._has_made_a_manager:
            self._stop("`create` has failed every time")

    def _bury(self, death: Died) -> None:
        cause = cause_of(death)
        if death.case in self._failing:
            first_run = self._failing.pop(death.case)
            symptoms = (*first_run.result.symptoms, _symptom(cause))
            self._record(replace(first_run.result, symptoms=symptoms), first_run.output)
            return
        if death.was_exiting:
            message = f"The process {cause.ending} after its last case."
            finding = Finding(RETURNS_CLAUSE, message, _where(cause))
            self._record(failure_outside_any_case(finding, cause.ending), death.output)
            return
        if death.case:
            result = self._fatal_result(death.case, cause)
            self._record(result, death.output)
            if self.gate.apply(result).outcome == "known_failure":
                return
        elif death.was_loading:
            self.problem = self._fatal_load(cause, death.output)
        else:  # No case is to blame, yet something in that process went badly wrong.
            self.problem = f"A worker {cause.ending} outside any case.\n{death.output}".strip()
        self._timeouts += cause.timed_out
        self._deaths += not cause.timed_out
        if self._timeouts >= MOST_TIMEOUTS:
            self._stop(f"{self._timeouts} cases timed out")
        elif self._deaths >= MOST_DEATHS:
            self._stop(f"{self._deaths} cases ended their process")

    def _stop(self, reason: str) -> None:
        if not self.complete:
            self.stopped = reason

    def _fatal_result(self, case_id: str, cause: Cause) -> CaseResult:
        case = self.selected.cases[case_id]
        if cause.timed_out:
            seconds = self.arguments.timeout * case.timeout_factor
            message = f"The case timed out after {seconds:g} s (see --timeout)."
        else:
            message = f"The process {cause.ending} in the middle of the case."
        finding = Finding(RETURNS_CLAUSE, message, _where(cause))
        result = CaseResult(case.id, case.clauses, case.profile, "failed", (finding,))
        return replace(result, symptoms=(_symptom(cause),))

    def _fatal_load(self, cause: Cause, output: str) -> str:
        impl, seconds = self.arguments.impl, self.arguments.load_timeout
        if cause.timed_out:
            headline = f"Loading {impl!r} timed out after {seconds:g} s (see --load-timeout)."
        else:
            headline = f"The process {cause.ending} while loading {impl!r}."
        return "\n".join([headline, *(f"  at {frame}" for frame in cause.frames), output]).strip()


def _where(cause: Cause) -> dict[str, str]:
    return {"where": "\n".join(cause.frames)} if cause.frames else {}


def _symptom(cause: Cause) -> str:
    return f"{RETURNS_CLAUSE} ({'timed out' if cause.timed_out else cause.ending})"
