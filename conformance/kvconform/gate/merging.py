"""Joins the reports of shards, and judges them as one run."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvconform.gate.arguments import Arguments, UsageError, parse_shard
from kvconform.gate.baseline import BaselineError
from kvconform.gate.messages import Finished, Loaded
from kvconform.gate.ownership import baseline_for, require_same_run
from kvconform.gate.progress import Progress
from kvconform.gate.runs import finish, no_verdict
from kvconform.gate.selection import Selected, select
from kvconform.report.files import ReportError, read_report, report_file
from kvconform.report.model import CaseReport, Report
from kvconform.results import OUTSIDE_ANY_CASE, CaseResult, Finding

_MUST_AGREE = (
    "suite",
    "implementation",
    "impl",
    "options",
    "device",
    "seed",
    "capabilities",
    "block_sizes",
)
_FILTERS = ("clauses", "cases", "profiles", "keyword", "scenarios")


def merge(paths: Sequence[Path], gate: Arguments) -> Report:
    """Return the report of the whole run.

    `gate` has the baseline and the required profiles. Without them, the shards' own apply.
    """
    arguments = gate
    try:
        shards = {file: _read(file) for file in map(report_file, paths)}
        arguments = _whole_arguments(shards, gate)
        arguments.check()
        _check_complete(shards)
        selected = _selected(arguments, shards.values())
        baseline = baseline_for(arguments)
        require_same_run(baseline, arguments)
        progress = Progress(arguments, selected, baseline)
    except (UsageError, BaselineError, ReportError) as error:
        return no_verdict(arguments, str(error))
    for file, shard in shards.items():
        loaded = Loaded(
            shard.implementation.name,
            shard.implementation.version,
            shard.capabilities,
            shard.block_sizes,
            shard.warnings,
            connector=shard.connector,
        )
        progress.note(loaded)
        progress.earlier_traits += [{k: v} for k, values in shard.traits.items() for v in values]
        progress.hits.update(shard.hits.model_dump())
        progress.allowances.update(shard.allowances)
        for case in shard.cases:
            progress.note(Finished(_before_the_gate(case, file.parent), case.output))
    return finish(progress)


def _selected(arguments: Arguments, shards: Collection[Report]) -> Selected:
    """Return the cases that the shards ran. Shards of an earlier release lack the newer cases."""
    selected = select(replace(arguments, thorough=True))
    ran = [case.id for shard in shards for case in shard.cases if case.id != OUTSIDE_ANY_CASE]
    counts = [shard.selection.count for shard in shards]
    cases = {name: case for name in set(ran) if (case := selected.cases.get(name))}
    if not len(cases) == len(ran) == sum(counts) or max(counts) > min(counts) + 1:
        raise UsageError("The shards' cases are not those of one run of this kvconform.")
    return replace(selected, cases={name: cases[name] for name in selected.cases if name in cases})


def _read(file: Path) -> Report:
    report = read_report(file)
    if not report.selection.shard:
        raise UsageError(f"{file} is not the report of a run with --shard.")
    return report


def _whole_arguments(shards: dict[Path, Report], gate: Arguments) -> Arguments:
    (first_file, first), *others = shards.items()
    for file, shard in others:
        differing = [name for name in _MUST_AGREE if getattr(shard, name) != getattr(first, name)]
        differing += [
            name
            for name in _FILTERS
            if getattr(shard.selection, name) != getattr(first.selection, name)
        ]
        if differing and shard.complete and first.complete:
            raise UsageError(f"{first_file} and {file} differ in: {', '.join(differing)}.")
    required = dict.fromkeys(profile for shard in shards.values() for profile in shard.required)
    return replace(
        gate,
        impl=first.impl,
        options=first.options,
        device=first.device,
        seed=first.seed,
        baseline=gate.baseline or (first.baseline.file if first.baseline else None),
        required=gate.required or list(required),
        **{name: getattr(first.selection, name) for name in _FILTERS},
    )


def _check_complete(shards: dict[Path, Report]) -> None:
    found = sorted(parse_shard(shard.selection.shard) for shard in shards.values())
    count = found[0][1]
    if len(set(found)) < len(found) or any(total != count for _, total in found):
        listed = ", ".join(f"{index}/{total}" for index, total in found)
        raise UsageError(f"These are not the shards of one run: {listed}.")
    if missing := sorted(set(range(1, count + 1)) - {index for index, _ in found}):
        raise UsageError(f"Shards are missing: {', '.join(f'{i}/{count}' for i in missing[:20])}.")
    for file, shard in shards.items():
        if not shard.complete:
            raise UsageError(
                f"Shard {shard.selection.shard}, {file}, did not finish: {shard.reason}"
            )


def _before_the_gate(case: CaseReport, folder: Path) -> CaseResult:
    outcome, reason = case.outcome, case.reason
    if outcome == "known_failure":
        outcome, reason = "failed", ""
    elif outcome == "failed" and not case.findings:
        outcome, reason = "unsupported", reason.partition("but the case ")[2]
    findings = tuple(Finding(**finding.model_dump()) for finding in case.findings)
    scenario = _scenario(folder / "scenarios" / Path(case.scenario).name) if case.scenario else None
    result = CaseResult(case.id, tuple(case.clauses), case.profile, outcome, findings, reason)
    return replace(result, symptoms=tuple(case.symptoms), scenario=scenario, timeline=case.timeline)


def _scenario(file: Path) -> dict[str, Any] | None:
    """Read a shard's scenario file. If it is gone, the merged report names the case instead."""
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError):
        return None
