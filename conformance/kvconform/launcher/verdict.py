"""From a tally to the report, with its verdict."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from kvconform import __version__
from kvconform.launcher.tally import Tally
from kvconform.report.model import (
    CaseReport,
    ClauseText,
    FindingReport,
    Identity,
    Report,
    Selection,
    Verdict,
)
from kvconform.results import CaseResult
from kvconform.spec import CLAUSES

__all__ = ["conclude"]


def conclude(tally: Tally) -> Report:
    order, selected, loaded = tally.order, tally.selected, tally.loaded
    results = [tally.results[case] for case in selected.cases if case in tally.results]
    verdict, reason = _judge(tally, results)
    cited = {finding.clause for result in results for finding in result.findings}
    return Report(
        version=1,
        verdict=verdict,
        reason=reason,
        complete=tally.complete,
        suite=Identity(name="kvconform", version=__version__),
        implementation=Identity(
            name=loaded.name if loaded else order.impl,
            version=loaded.version if loaded else "unknown",
        ),
        impl=order.impl,
        options=order.options,
        device=order.device,
        seed=order.seed,
        capabilities=loaded.capabilities if loaded else [],
        block_sizes=loaded.block_sizes if loaded else None,
        traits=_traits_seen(results),
        selection=Selection(
            whole=selected.whole,
            count=len(selected.cases),
            clauses=list(order.clauses),
            cases=list(order.cases),
            profiles=list(order.profiles),
            files=list(order.files),
        ),
        clauses={
            clause.id: ClauseText(level=clause.level, text=clause.text)
            for clause in CLAUSES.values()
            if clause.id in cited
        },
        cases=[_case_report(result, tally) for result in results],
    )


def _judge(tally: Tally, results: list[CaseResult]) -> tuple[Verdict, str]:
    if tally.problem is not None:
        return "broken", tally.problem
    if any(result.outcome == "failed" for result in results):
        return "fail", tally.stopped or ""
    if not tally.complete:
        return "broken", "The run did not finish."
    checked = [result for result in results if result.outcome in ("passed", "advisory")]
    if not checked:
        return "broken", (
            "Nothing was checked: the implementation supports none of the selected cases. "
            f"For {results[0].id}: {results[0].reason}"
        )
    if tally.selected.whole and (unchecked := _unchecked_core(checked)):
        return "broken", (
            f"The core profile is not optional, yet no case could run for {', '.join(unchecked)}. "
            "See what the adapter declares."
        )
    return "pass", ""


def _unchecked_core(checked: Iterable[CaseResult]) -> list[str]:
    covered = {clause for result in checked for clause in result.clauses}
    return [
        clause.id
        for clause in CLAUSES.values()
        if clause.profile == "core" and clause.level == "MUST" and clause.id not in covered
    ]


def _traits_seen(results: Iterable[CaseResult]) -> dict[str, list[Any]]:
    seen: dict[str, list[Any]] = {}
    for result in results:
        for trait, value in (result.traits or {}).items():
            if value not in seen.setdefault(trait, []):
                seen[trait].append(value)
    return seen


def _case_report(result: CaseResult, tally: Tally) -> CaseReport:
    went_wrong = result.outcome not in ("passed", "unsupported")
    file = tally.selected.files.get(result.id)
    return CaseReport(
        id=result.id,
        clauses=list(result.clauses),
        profile=result.profile,
        outcome=result.outcome,
        findings=[FindingReport(**asdict(finding)) for finding in result.findings],
        reason=result.reason,
        output=tally.outputs[result.id],
        rerun=tally.order.rerun(result.id, file) if went_wrong else "",
    )
