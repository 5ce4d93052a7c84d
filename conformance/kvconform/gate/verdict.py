"""From a run's progress to the report, with its verdict."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from kvconform import __version__
from kvconform.fuzz.exploration import is_exploration
from kvconform.gate.expectations import mismatches, remarks
from kvconform.gate.ownership import why_seed_is_in_doubt
from kvconform.gate.progress import Progress
from kvconform.loading import without_secrets
from kvconform.protocol import Capability
from kvconform.report.folder import scenario_name
from kvconform.report.model import (
    BaselineReport,
    CaseReport,
    ClauseText,
    FileCoverage,
    FindingReport,
    Hits,
    Identity,
    Report,
    Selection,
    Verdict,
)
from kvconform.results import OUTSIDE_ANY_CASE, CaseResult, Lines
from kvconform.scenario.format import by_reference
from kvconform.sim.case import Case
from kvconform.spec import CLAUSES


def conclude(progress: Progress) -> Report:
    report = _report(progress)
    baseline, file = progress.gate.baseline, progress.arguments.baseline
    if baseline is None or file is None or progress.problem is not None:
        return report
    found = mismatches(baseline, report)
    if doubt := why_seed_is_in_doubt(baseline, report.seed, found):
        return report.model_copy(update={"verdict": "broken", "reason": doubt})
    changes = {
        "baseline": BaselineReport(file=file, updated=False, mismatches=found),
        "notes": [*report.notes, *remarks(baseline, report)],
    }
    if found:
        changes |= {"verdict": "fail", "reason": progress.stopped or ""}
    return report.model_copy(update=changes)


def _report(progress: Progress) -> Report:
    arguments, selected, loaded = progress.arguments, progress.selected, progress.loaded
    results = [progress.gate.apply(result) for result in _in_order(progress)]
    verdict, reason = _judge(progress, results)
    cited = {finding.clause for result in results for finding in result.findings}
    return Report(
        version=1,
        verdict=verdict,
        reason=reason,
        complete=progress.complete,
        suite=Identity(name="kvconform", version=__version__),
        implementation=Identity(
            name=loaded.name if loaded else without_secrets(arguments.impl),
            version=loaded.version if loaded else "unknown",
        ),
        impl=without_secrets(arguments.impl),
        options=arguments.options,
        device=arguments.device or (loaded and loaded.device) or None,
        connector=loaded.connector if loaded else None,
        seed=arguments.seed,
        capabilities=loaded.capabilities if loaded else [],
        block_sizes=loaded.block_sizes if loaded else None,
        traits=_traits_seen([*progress.earlier_traits, *(r.traits or {} for r in results)]),
        selection=Selection(
            whole=selected.whole,
            count=len(selected.cases),
            clauses=list(arguments.clauses),
            cases=list(arguments.cases),
            profiles=list(arguments.profiles),
            files=list(arguments.files),
            keyword=arguments.keyword,
            scenarios=list(arguments.scenarios),
            shard=arguments.shard or "",
        ),
        clauses={
            clause.id: ClauseText(level=clause.level, text=clause.text)
            for clause in CLAUSES.values()
            if clause.id in cited
        },
        cases=[_case_report(result, progress) for result in results],
        hits=Hits(**progress.hits),
        allowances=dict(sorted(progress.allowances.items())),
        coverage={_shown(file): _coverage(lines) for file, lines in sorted(progress.lines.items())},
        required=list(arguments.required),
        warnings=list(loaded.warnings) if loaded else [],
        notes=list(_notes(progress)),
    )


def _notes(progress: Progress) -> Iterator[str]:
    profiles = {case.profile for case in progress.selected.cases.values()}
    for profile in progress.arguments.required:
        if profiles and profile not in profiles:
            yield f"--require={profile} checked nothing: no selected case is in that profile."
    if progress.arguments.covered and progress.complete and not progress.lines:
        yield "--cov found no Python file of that name."


def _shown(file: str) -> str:
    path, here = Path(file), Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def _coverage(lines: Lines) -> FileCoverage:
    groups = groupby(lines.statements, lambda line: line in lines.missed)
    runs = [list(run) for is_missed, run in groups if is_missed]
    spans = (f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)
    return FileCoverage(
        statements=len(lines.statements), missed=len(lines.missed), lines=", ".join(spans)
    )


def _in_order(progress: Progress) -> list[CaseResult]:
    cases = [*progress.selected.cases, OUTSIDE_ANY_CASE]
    return [progress.results[case] for case in cases if case in progress.results]


def _judge(progress: Progress, results: list[CaseResult]) -> tuple[Verdict, str]:
    if progress.problem is None and any(result.outcome == "failed" for result in results):
        return "fail", progress.stopped or ""
    reason = why_no_verdict(progress)
    return ("pass", "") if reason is None else ("broken", reason)


def why_no_verdict(progress: Progress) -> str | None:
    """What would keep this run from passing, even if every failure in it were excused."""
    if progress.problem is not None:
        return progress.problem
    if not progress.complete:
        return "The run did not finish."
    results = _in_order(progress)
    checked = [result for result in results if result.outcome not in ("unsupported", "cut_short")]
    if not checked:
        return (
            "Nothing was checked: the implementation can finish none of the selected cases. "
            f"For {results[0].id}: {results[0].reason}"
        )
    # In a whole run, a parser that works says nothing of the manager.
    passed = (r for r in checked if r.outcome in ("passed", "advisory"))
    if not any(result.profile != "config" or not progress.selected.whole for result in passed):
        return "No case has passed, so nothing shows that the implementation works at all."
    is_about_a_connector = progress.loaded and progress.loaded.connector
    is_about_the_manager = not (is_about_a_connector or progress.arguments.is_for_a_server)
    if progress.selected.whole and is_about_the_manager and (unchecked := _unchecked_core(checked)):
        return (
            f"The core profile is not optional, yet no case could run for {', '.join(unchecked)}. "
            "See what the adapter declares."
        )
    if progress.selected.whole and is_about_the_manager:
        return _unexercised_capability(progress, checked)
    return None


def _unchecked_core(checked: Iterable[CaseResult]) -> list[str]:
    covered = {clause for result in checked for clause in result.clauses}
    return [
        clause.id
        for clause in CLAUSES.values()
        if clause.profile == "core" and clause.level == "MUST" and clause.id not in covered
    ]


def _unexercised_capability(progress: Progress, checked: Iterable[CaseResult]) -> str | None:
    """Name a declared capability that no case has exercised. A pass would vouch for it."""
    # A walk may pass without ever drawing the moves of a capability.
    needs = {
        name: case.needs
        for name, case in progress.selected.cases.items()
        if isinstance(case, Case) and not case.is_random
    }
    exercised = {Capability.TENSORS}  # Every read and write goes through it.
    exercised.update(*(needs.get(result.id, ()) for result in checked))
    declared = progress.loaded.capabilities if progress.loaded else []
    capability = next((name for name in declared if name not in exercised), None)
    if capability is None:
        return None
    reasons = {r.reason for r in _in_order(progress) if capability in needs.get(r.id, ())}
    nearest = min(sorted(reasons), key=len, default="is missing from the shards")
    return (
        f"The adapter declares `{capability}`, and no case could exercise it. "
        f"The nearest {nearest}. Declare that too, or leave `{capability}` out."
    )


def _traits_seen(sightings: Iterable[dict[str, Any]]) -> dict[str, list[Any]]:
    seen: dict[str, list[Any]] = {}
    for traits in sightings:
        for trait, value in traits.items():
            if value not in seen.setdefault(trait, []):
                seen[trait].append(value)
    return seen


def _case_report(result: CaseResult, progress: Progress) -> CaseReport:
    went_wrong = result.outcome not in ("passed", "unsupported", "cut_short")
    file = progress.selected.files.get(result.id)
    case, baseline = progress.selected.cases.get(result.id), progress.gate.baseline
    repeatable = case is not None and not is_exploration(result.id)
    scenario = None
    if result.findings and result.outcome in ("failed", "known_failure") and file is None:
        # A worker that died has left no record of its steps.
        scenario = result.scenario or (
            by_reference(result.id, progress.arguments.seed) if repeatable else None
        )
    pool_tokens = case.config.setting("max_tokens") if isinstance(case, Case) else None
    return CaseReport(
        id=result.id,
        clauses=list(result.clauses),
        profile=result.profile,
        outcome=result.outcome,
        findings=[FindingReport(**asdict(finding)) for finding in result.findings],
        reason=result.reason,
        symptoms=list(result.symptoms) if progress.arguments.is_gated else [],
        output=progress.outputs[result.id],
        rerun=progress.arguments.rerun(result.id, file) if went_wrong and repeatable else "",
        scenario=scenario_name(result.id) if scenario else "",
        scenario_content=scenario,
        timeline=result.timeline,
        pool_tokens=pool_tokens if result.findings else None,
        new=bool(case and baseline and result.outcome == "failed" and baseline.predates(case.id)),
    )
