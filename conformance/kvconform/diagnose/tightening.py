"""Finds the tightest traits and capabilities under which a manager passes the default run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from kvconform.diagnose.alternatives import TRAITS, Change, alternatives
from kvconform.driver.config import Subject
from kvconform.driver.errors import NoVerdict
from kvconform.protocol import TRTLLM_QUIRKS, Capability, Traits
from kvconform.results import CaseResult
from kvconform.runner import run_case
from kvconform.sim.case import Case

_NEVER_TRIED = {Capability.TENSORS, Capability.CONFIG, Capability.STORE}
"""These capabilities change how the suite reaches the backend, so they cannot simply be tried."""

Progress = Callable[[str, Sequence[Case]], Iterable[Case]]


class Search:
    """Loosens what fails, tightens what passes, and then tries what is not declared."""

    def __init__(
        self,
        subject: Subject,
        cases: Iterable[Case],
        progress: Progress,
        left_out: Sequence[Case] = (),
    ) -> None:
        """`left_out` are the cases that a selection has passed over."""
        self.subject, self._cases, self._progress = subject, list(cases), progress
        self._left_out = left_out
        self.traits: dict[str, Any] = {}
        """The traits of the subject's first manager, with the changes so far."""
        self.failures: list[CaseResult] = []
        """The failures that no declaration avoids."""
        self.excused: dict[str | Capability, CaseResult] = {}
        """For each trait or capability that was loosened, the failure that this avoids."""
        self._quirks_used: set[str] = set()
        self._failing: dict[str, Case] = {}
        self._loosened: set[tuple[str | Capability, str]] = set()

    def run(self) -> None:
        self.subject = Change("quirks", TRTLLM_QUIRKS)(self.subject)
        self._loosen()
        for name, (values, _) in TRAITS.items():
            current = self.traits[name]
            tighter = values[: values.index(current) if current in values else -1]
            self._accept_first(Change(name, value) for value in tighter)
        for capability in Capability:
            if capability not in {*self.subject.declaration.capabilities, *_NEVER_TRIED}:
                self._accept_first([Change(capability, True)])
        self._accept(Change("quirks", tuple(q for q in TRTLLM_QUIRKS if q in self._quirks_used)))
        self._forget_failures_that_now_pass()

    def declaration(self) -> str:
        """Return the declaration that was found, as Python to paste into an adapter."""
        defaults = asdict(Traits())
        changed = [Change(*item) for item in self.traits.items() if item[1] != defaults[item[0]]]
        names = [c.name for c in Capability if c in self.subject.declaration.capabilities]
        return "\n".join(
            [
                "from kvconform.protocol import Capability, Traits",
                "",
                "capabilities = [",
                *(f"    Capability.{name}," for name in names),
                "]",
                "traits = Traits(",
                *(f"    {change}," for change in changed),
                ")",
                *self._warnings(),
            ]
        )

    def _warnings(self) -> Iterator[str]:
        if self._left_out:
            yield "\n# Only some cases were tried. Make a whole run with this declaration."
        for name, result in self.excused.items():
            finding, label = result.findings[0], getattr(name, "value", name)
            yield f"\n# The change of `{label}` hides a failure of {finding.clause} in {result.id}:"
            yield f"#   {ascii(finding.message)[1:-1]}"
            yield "# If the backend is not meant to do that, mend it, and keep your declaration."

    def _forget_failures_that_now_pass(self) -> None:
        """A change that was made for a later case may avoid an earlier failure too."""
        again = (run_case(self._failing[result.id], self.subject) for result in self.failures)
        self.failures = list(filter(_fails, again))

    def _loosen(self) -> None:
        """One change may fail a case that has passed, so the cases run until none is needed."""
        while True:
            changes = len(self._loosened)
            for case in self._progress("as declared", list(self._cases)):
                while _fails(result := self._run(case)):
                    if not self._avoid(case, result):
                        self.failures.append(result)
                        self._failing[case.id] = case
                        self._cases.remove(case)
                        break
            if not self.traits:
                first = self.failures[0]
                raise NoVerdict(first.reason or first.findings[0].message)
            if len(self._loosened) == changes:
                return

    def _avoid(self, case: Case, failed: CaseResult) -> bool:
        if failed.outcome == "error" or not failed.traits:
            return False
        for change in alternatives(failed.findings[0].clause, failed.traits):
            key = change.name, repr(change.value)
            if key not in self._loosened and not _fails(run_case(case, change(self.subject))):
                self._loosened.add(key)
                self.excused[change.name] = failed
                self._accept(change)
                return True
        return False

    def _accept_first(self, changes: Iterable[Change]) -> None:
        for change in changes:
            if self._passes_with(change):
                self._accept(change)
                return

    def _passes_with(self, change: Change) -> bool:
        """Whether all cases pass with this change. The cases about the change are run first."""
        subject = change(self.subject)

        def is_about(case: Case) -> bool:
            """A walk may pass without ever drawing the moves of a capability."""
            is_named = change.name in case.needs or change.name in case.traits
            return is_named and not case.is_random

        is_selected = any(map(is_about, self._cases))
        if self._left_out and not is_selected:
            return False
        # A manager that lacks a feature may well pass some of the cases that need it.
        cases = [*self._cases, *filter(is_about, self._left_out)]
        has_shown = not (isinstance(change.name, Capability) or is_selected)
        for case in self._progress(str(change), sorted(cases, key=is_about, reverse=True)):
            if not (has_shown or is_about(case)):
                return False
            result = run_case(case, subject)
            if _fails(result):
                self._try_first_from_now_on(case)
                return False
            has_shown |= result.outcome in ("passed", "advisory")
            self._quirks_used.update(result.allowances)
        return has_shown

    def _try_first_from_now_on(self, case: Case) -> None:
        self._cases.sort(key=lambda other: other is not case)

    def _run(self, case: Case) -> CaseResult:
        result = run_case(case, self.subject)
        self.traits = self.traits or dict(result.traits or {})
        self._quirks_used.update(result.allowances)
        return result

    def _accept(self, change: Change) -> None:
        self.subject = change(self.subject)
        if not isinstance(change.name, Capability):
            self.traits[change.name] = change.value


def _fails(result: CaseResult) -> bool:
    return result.outcome in ("failed", "error")
