"""Holds results against what the user expects of them: `--baseline` and `--require`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kvconform.report.baseline import Baseline, KnownFailure, index_cases
from kvconform.report.model import Mismatch, Report
from kvconform.results import CaseResult


@dataclass(frozen=True)
class Gate:
    baseline: Baseline | None = None
    required: Sequence[str] = ()

    def apply(self, result: CaseResult) -> CaseResult:
        if result.outcome == "unsupported" and result.profile in self.required:
            reason = f"--require={result.profile}, but the case {result.reason}"
            return replace(result, outcome="failed", reason=reason, findings=())
        entry = self.baseline.entries.get(result.id) if self.baseline else None
        if entry and result.outcome == "failed" and result.findings[0].clause == entry.clause:
            return replace(result, outcome="known_failure", reason=entry.reason)
        return result


def baseline_of(report: Report, old: Baseline | None) -> Baseline:
    """The baseline that a whole, complete run would pass against, with the reasons of `old`."""
    reasons = {entry.case: entry.reason for entry in old.known_failures} if old else {}
    return Baseline(
        version=1,
        known_failures=[
            KnownFailure(case=case.id, clause=case.violated, reason=reasons.get(case.id, ""))
            for case in report.cases
            if case.violated
        ],
        suite=report.suite,
        implementation=report.implementation,
        options=report.options,
        capabilities=report.capabilities,
        block_sizes=report.block_sizes,
        traits=report.traits,
        suite_cases=index_cases(case.id for case in report.cases),
    )


def mismatches(baseline: Baseline, report: Report) -> list[Mismatch]:
    """Where the baseline no longer describes the implementation. New failures are not listed."""
    return [*_stale_entries(baseline, report), *_withdrawals(baseline, report)]


def _stale_entries(baseline: Baseline, report: Report) -> Iterator[Mismatch]:
    cases = {case.id: case for case in report.cases}
    for entry in baseline.known_failures:
        case = cases.get(entry.case)
        listed = f"{entry.case} is listed under {entry.clause}, but"
        if case is None:
            if report.covers_suite:
                yield Mismatch(kind="no_such_case", message=f"{listed} the suite has no such case")
        elif case.outcome in ("passed", "advisory"):
            yield Mismatch(kind="now_passes", message=f"{listed} now passes")
        elif case.violated is None and case.outcome != "error":
            yield Mismatch(kind="not_run", message=f"{listed} is unsupported: {case.reason}")
        elif case.outcome == "failed":
            yield Mismatch(kind="other_clause", message=f"{listed} now violates {case.violated}")


def _withdrawals(baseline: Baseline, report: Report) -> Iterator[Mismatch]:
    """Each of these stops cases from running or asks less of them, with no failure to show it."""
    gone = [f"the capability {c}" for c in baseline.capabilities if c not in report.capabilities]
    if report.block_sizes is not None:
        if baseline.block_sizes is None:
            gone.append("support for any block size")
        else:
            gone += [f"block size {n}" for n in baseline.block_sizes if n not in report.block_sizes]
    # Traits vary with the configuration, so only a run of every case meets all their values.
    if report.covers_suite:
        gone += [
            f"the trait {trait}={value}"
            for trait, values in report.traits.items()
            for value in baseline.traits.get(trait, ())
            if value not in values
        ]
    return (Mismatch(kind="dropped", message=f"{what} is no longer declared") for what in gone)


def remarks(baseline: Baseline, report: Report) -> Iterator[str]:
    """What a reader should know about the baseline, though it fails nothing."""
    if baseline.suite and baseline.suite != report.suite:
        yield f"The baseline was recorded with kvconform {baseline.suite.version}."
    if baseline.implementation and baseline.implementation.name != report.implementation.name:
        yield f"The baseline was recorded for {baseline.implementation.name}."
    if baseline.options is not None and baseline.options != report.options:
        options = " ".join(f"{key}={value}" for key, value in baseline.options.items())
        yield f"The baseline was recorded with other options: {options or 'none'}."
    if unexplained := sum(not entry.reason.strip() for entry in baseline.known_failures):
        yield f"Entries of the baseline that have no reason yet: {unexplained}."
