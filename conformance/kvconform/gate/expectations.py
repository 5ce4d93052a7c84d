"""Holds results against what the user expects of them: `--baseline` and `--require`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kvconform.gate.baseline import Baseline, KnownFailure, index_cases, index_symptoms
from kvconform.loading import is_address
from kvconform.report.model import Mismatch, Report
from kvconform.report.outline import counted
from kvconform.results import OUTSIDE_ANY_CASE, CaseResult

_SYMPTOMS_SHOWN = 3


@dataclass(frozen=True)
class Gate:
    baseline: Baseline | None = None
    required: Sequence[str] = ()

    def apply(self, result: CaseResult) -> CaseResult:
        if result.outcome == "unsupported" and result.profile in self.required:
            reason = f"--require={result.profile}, but the case {result.reason}"
            return replace(result, outcome="failed", reason=reason, findings=())
        entry = self.baseline.entries.get(result.id) if self.baseline else None
        if entry is None or result.outcome != "failed":
            return result
        if result.findings[0].clause != entry.clause or entry.unlisted(result.symptoms):
            return result
        return replace(result, outcome="known_failure", reason=entry.reason)


def baseline_of(report: Report, old: Baseline | None) -> Baseline:
    """The baseline that a whole, complete run would pass against, with the reasons of `old`."""
    reasons = {entry.case: entry.reason for entry in old.known_failures} if old else {}
    old_options = (old and old.options) or {}
    varying = {key: None for key, value in old_options.items() if value is None}
    return Baseline(
        version=1,
        known_failures=[
            KnownFailure(
                case=case.id,
                clause=case.violated,
                reason=reasons.get(case.id, ""),
                symptoms=index_symptoms(case.symptoms),
            )
            for case in report.cases
            if case.violated
        ],
        suite=report.suite,
        implementation=report.implementation,
        # A server may listen on another port next time.
        impl=None if is_address(report.impl) else report.impl,
        options={**report.options, **varying},
        seed=report.seed,
        capabilities=report.capabilities,
        block_sizes=report.block_sizes,
        traits=report.traits,
        suite_cases=index_cases(case.id for case in report.cases if case.id != OUTSIDE_ANY_CASE),
    )


def mismatches(baseline: Baseline, report: Report) -> list[Mismatch]:
    """Where the baseline no longer describes the implementation. New failures are not listed."""
    return [*_stale_entries(baseline, report), *_withdrawals(baseline, report)]


def _stale_entries(baseline: Baseline, report: Report) -> Iterator[Mismatch]:
    cases = {case.id: case for case in report.cases}
    for entry in baseline.known_failures:
        case = cases.get(entry.case)
        listed = f"{entry.case} is listed under {entry.clause}, but"
        if case is None and entry.case == OUTSIDE_ANY_CASE:
            if report.covers_suite:
                yield Mismatch(kind="now_passes", message=f"{listed} now passes")
        elif case is None:
            if report.covers_suite:
                yield Mismatch(kind="no_such_case", message=f"{listed} the suite has no such case")
        elif case.outcome in ("passed", "advisory"):
            yield Mismatch(kind="now_passes", message=f"{listed} now passes")
        elif case.violated is None and case.outcome != "error":
            how = "was cut short" if case.outcome == "cut_short" else "is unsupported"
            yield Mismatch(kind="not_run", message=f"{listed} {how}: {case.reason}")
        elif case.outcome == "failed" and case.violated != entry.clause:
            yield Mismatch(kind="other_clause", message=f"{listed} now violates {case.violated}")
        elif case.outcome == "failed":
            symptoms = "; ".join(entry.unlisted(case.symptoms)[:_SYMPTOMS_SHOWN])
            message = f"{listed} has new symptoms: {symptoms}"
            yield Mismatch(kind="other_symptom", message=message)


def _withdrawals(baseline: Baseline, report: Report) -> Iterator[Mismatch]:
    """Yield each capability, block size and trait that the baseline has and the run lacks.

    Dropping one stops cases from running or asks less of them, with no failure to show it.
    """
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
    if vague := sum(entry.symptoms is None for entry in baseline.known_failures):
        yield (
            f"The baseline lists {counted(vague, 'case')} without symptoms, so any violation of "
            "the listed clause is excused there. --update-baseline records the symptoms."
        )
    if unexplained := sum(not entry.reason.strip() for entry in baseline.known_failures):
        yield f"The baseline lists {counted(unexplained, 'case')} with an empty `reason`."
