"""How a run begins, and how it ends: with a report, and perhaps an updated baseline."""

from dataclasses import replace
from pathlib import Path

from kvconform.gate.arguments import Arguments
from kvconform.gate.baseline import BaselineError, write_baseline
from kvconform.gate.expectations import baseline_of, mismatches
from kvconform.gate.ownership import baseline_for, require_same_run
from kvconform.gate.progress import Progress
from kvconform.gate.selection import Selected, select
from kvconform.gate.verdict import conclude, why_no_verdict
from kvconform.report.model import BaselineReport, Report


def begin(arguments: Arguments) -> Progress:
    """Check the arguments and select the cases. Raises `UsageError` or `BaselineError`."""
    arguments.check()
    baseline = baseline_for(arguments)
    require_same_run(baseline, arguments)
    return Progress(arguments, select(arguments, baseline), baseline)


def finish(progress: Progress) -> Report:
    if progress.arguments.update_baseline and progress.arguments.baseline is not None:
        return _update_baseline(progress, progress.arguments.baseline)
    return conclude(progress)


def no_verdict(arguments: Arguments, reason: str) -> Report:
    """The report of a run in which no case has run."""
    progress = Progress(arguments, Selected())
    progress.problem = reason
    return conclude(progress)


def _update_baseline(progress: Progress, file: str) -> Report:
    """Write the baseline and judge the run by it, or else leave it alone and give no verdict."""
    old, before = progress.gate.baseline, conclude(progress)
    if reason := why_no_verdict(progress) or (before.verdict == "broken" and before.reason):
        progress.problem = f"{progress.stopped or reason}\nThe baseline was not updated."
        return conclude(progress)
    new = baseline_of(before, old)
    try:
        write_baseline(new, Path(file))
    except BaselineError as error:
        progress.problem = str(error)
        return conclude(progress)
    progress.gate = replace(progress.gate, baseline=new)
    report = conclude(progress)
    accepted = [f"Accepted: {m.message}." for m in mismatches(old, before)] if old else []
    baseline = BaselineReport(file=file, updated=True, mismatches=[])
    return report.model_copy(update={"baseline": baseline, "notes": [*accepted, *report.notes]})
