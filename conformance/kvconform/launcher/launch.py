"""A whole run, from the arguments to the report."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from kvconform.launcher.arguments import Arguments, UsageError
from kvconform.launcher.gate import baseline_of, mismatches
from kvconform.launcher.progress import Progress
from kvconform.launcher.selection import Selected, select
from kvconform.launcher.session import start_session
from kvconform.launcher.verdict import conclude, why_no_verdict
from kvconform.launcher.workspace import Plan
from kvconform.report.baseline import Baseline, BaselineError, read_baseline, write_baseline
from kvconform.report.model import BaselineReport, Report

_MOST_CASES_FOR_ONE_WORKER = 1000

OnProgress = Callable[[int, int], None]
"""Told how many cases are done, and out of how many."""


def launch(arguments: Arguments, on_progress: OnProgress) -> Report:
    """Bad arguments, a bad adapter and Ctrl-C all give a report too, with the verdict `broken`."""
    try:
        arguments.check()
        arguments = replace(arguments, workers=arguments.workers or _usual_workers(arguments))
        baseline = baseline_for(arguments)
        progress = Progress(arguments, select(arguments, baseline), baseline)
    except (UsageError, BaselineError) as error:
        return no_verdict(arguments, str(error))
    try:
        # pytest-xdist replaces a dead worker, but can itself fall over when two die at once.
        while not progress.over:
            _run_session(progress, on_progress)
    except KeyboardInterrupt:
        progress.problem = "The run was interrupted."
    return finish(progress)


def finish(progress: Progress) -> Report:
    if progress.arguments.update_baseline and progress.arguments.baseline is not None:
        return _update_baseline(progress, progress.arguments.baseline)
    return conclude(progress)


def no_verdict(arguments: Arguments, reason: str) -> Report:
    """The report of a run in which no case has run."""
    progress = Progress(arguments, Selected())
    progress.problem = reason
    return conclude(progress)


def _usual_workers(arguments: Arguments) -> int:
    """A second process pays for its own start only on a long run."""
    is_long = arguments.fuzz or len(select(arguments).cases) > _MOST_CASES_FOR_ONE_WORKER
    return min(2, os.cpu_count() or 1) if is_long else 1


def baseline_for(arguments: Arguments) -> Baseline | None:
    if arguments.baseline is None or (
        arguments.update_baseline and not Path(arguments.baseline).exists()
    ):
        return None
    return read_baseline(Path(arguments.baseline))


def _update_baseline(progress: Progress, file: str) -> Report:
    """Write the baseline and judge the run by it, or else leave it alone and give no verdict."""
    if (reason := why_no_verdict(progress)) is not None:
        progress.problem = f"{progress.stopped or reason}\nThe baseline was not updated."
        return conclude(progress)
    old, before = progress.gate.baseline, conclude(progress)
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


def _run_session(progress: Progress, on_progress: OnProgress) -> None:
    done_before = len(progress.results)
    progress.new_session()
    with start_session(Plan(progress.arguments, progress.remaining(), Path.cwd())) as session:
        for event in session.events():
            progress.note(event)
            on_progress(len(progress.results), len(progress.selected.cases))
            if progress.over:
                break
        if progress.complete:
            session.let_finish()
        elif not progress.over and len(progress.results) == done_before:
            progress.problem = (
                f"The workers gave no result for {progress.remaining()[0]}. "
                f"pytest's last words were:\n{session.log()}"
            )
