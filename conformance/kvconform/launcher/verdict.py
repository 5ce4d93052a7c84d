"""From a tally to the report, with its verdict."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from kvconform import __version__
from kvconform.launcher.gate import mismatches, remarks
from kvconform.launcher.tally import Tally
from kvconform.report.files import scenario_name
from kvconform.report.model import (
    BaselineReport,
    CaseReport,
    ClauseText,
    FindingReport,
    Identity,
    Report,
    Selection,
    Verdict,
)
from kvconform.results import CaseResult
from kvconform.runner import by_reference
from kvconform.spec import CLAUSES


def conclude(tally: Tally) -> Report:
    report = _report(tally)
    baseline, file = tally.gate.baseline, tally.order.baseline
    if baseline is None or file is None or tally.problem is not None:
        return report
    found = mismatches(baseline, report)
    return report.model_copy(
        update={
            "baseline": BaselineReport(file=file, updated=False, mismatches=found),
            "notes": [*report.notes, *remarks(baseline, report)],
            **({"verdict": "fail", "reason": tally.stopped or ""} if found else {}),
        }
    )


def _report(tally: Tally) -> Report:
    order, selected, loaded = tally.order, tally.selected, tally.loaded
    results = [tally.gate.apply(result) for result in _in_order(tally)]
    profiles = {case.profile for case in selected.cases.values()}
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
        traits=_traits_seen([*tally.earlier_traits, *(r.traits or {} for r in results)]),
        selection=Selection(
            whole=selected.whole,
            count=len(selected.cases),
            clauses=list(order.clauses),
            cases=list(order.cases),
            profiles=list(order.profiles),
            files=list(order.files),
            shard=order.shard or "",
        ),
        clauses={
            clause.id: ClauseText(level=clause.level, text=clause.text)
            for clause in CLAUSES.values()
            if clause.id in cited
        },
        cases=[_case_report(result, tally) for result in results],
        required=list(order.required),
        warnings=list(loaded.warnings) if loaded else [],
        notes=[
            f"--require={profile} checked nothing: no selected case is in that profile."
            for profile in order.required
            if profiles and profile not in profiles
        ],
    )


def _in_order(tally: Tally) -> list[CaseResult]:
    return [tally.results[case] for case in tally.selected.cases if case in tally.results]


def _judge(tally: Tally, results: list[CaseResult]) -> tuple[Verdict, str]:
    if tally.problem is None and any(result.outcome == "failed" for result in results):
        return "fail", tally.stopped or ""
    reason = why_no_verdict(tally)
    return ("pass", "") if reason is None else ("broken", reason)


def why_no_verdict(tally: Tally) -> str | None:
    """What would keep this run from passing, even if every failure in it were excused."""
    if tally.problem is not None:
        return tally.problem
    if not tally.complete:
        return "The run did not finish."
    results = _in_order(tally)
    checked = [result for result in results if result.outcome != "unsupported"]
    if not checked:
        return (
            "Nothing was checked: the implementation supports none of the selected cases. "
            f"For {results[0].id}: {results[0].reason}"
        )
    if tally.selected.whole and (unchecked := _unchecked_core(checked)):
        return (
            f"The core profile is not optional, yet no case could run for {', '.join(unchecked)}. "
            "See what the adapter declares."
        )
    return None


def _unchecked_core(checked: Iterable[CaseResult]) -> list[str]:
    covered = {clause for result in checked for clause in result.clauses}
    return [
        clause.id
        for clause in CLAUSES.values()
        if clause.profile == "core" and clause.level == "MUST" and clause.id not in covered
    ]


def _traits_seen(sightings: Iterable[dict[str, Any]]) -> dict[str, list[Any]]:
    seen: dict[str, list[Any]] = {}
    for traits in sightings:
        for trait, value in traits.items():
            if value not in seen.setdefault(trait, []):
                seen[trait].append(value)
    return seen


def _case_report(result: CaseResult, tally: Tally) -> CaseReport:
    went_wrong = result.outcome not in ("passed", "unsupported")
    file = tally.selected.files.get(result.id)
    config, baseline = tally.selected.cases[result.id].config, tally.gate.baseline
    repeatable = not result.id.startswith("exploration[")
    scenario = None
    if result.findings and result.outcome in ("failed", "known_failure") and file is None:
        # A worker that died has left no record of its steps.
        scenario = result.scenario or (
            by_reference(result.id, tally.order.seed) if repeatable else None
        )
    return CaseReport(
        id=result.id,
        clauses=list(result.clauses),
        profile=result.profile,
        outcome=result.outcome,
        findings=[FindingReport(**asdict(finding)) for finding in result.findings],
        reason=result.reason,
        output=tally.outputs[result.id],
        rerun=tally.order.rerun(result.id, file) if went_wrong and repeatable else "",
        scenario=scenario_name(result.id) if scenario else "",
        scenario_content=scenario,
        timeline=result.timeline,
        pool_tokens=config.setting("max_tokens") if result.findings else None,
        new=result.outcome == "failed" and baseline is not None and baseline.predates(result.id),
    )
