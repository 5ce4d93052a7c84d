"""A whole run, from the order to the report."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from kvconform.launcher.gate import baseline_of, mismatches
from kvconform.launcher.order import Order, UsageError
from kvconform.launcher.selection import Selected, select
from kvconform.launcher.session import start_session
from kvconform.launcher.tally import Tally
from kvconform.launcher.verdict import conclude, why_no_verdict
from kvconform.launcher.workspace import Plan
from kvconform.report.baseline import Baseline, BaselineError, read_baseline, write_baseline
from kvconform.report.model import BaselineReport, Report

_MOST_CASES_FOR_ONE_WORKER = 1000

OnProgress = Callable[[int, int], None]
"""Told how many cases are done, and out of how many."""


def launch(order: Order, on_progress: OnProgress) -> Report:
    """Bad arguments, a bad adapter and Ctrl-C all give a report too, with the verdict `broken`."""
    try:
        order.check()
        order = replace(order, workers=order.workers or _usual_workers(order))
        tally = Tally(order, select(order), baseline_for(order))
    except (UsageError, BaselineError) as error:
        return no_verdict(order, str(error))
    try:
        # pytest-xdist replaces a dead worker, but can itself fall over when two die at once.
        while not tally.over:
            _run_session(tally, on_progress)
    except KeyboardInterrupt:
        tally.problem = "The run was interrupted."
    return finish(tally)


def finish(tally: Tally) -> Report:
    if tally.order.update_baseline and tally.order.baseline is not None:
        return _update_baseline(tally, tally.order.baseline)
    return conclude(tally)


def no_verdict(order: Order, reason: str) -> Report:
    """The report of a run in which no case has run."""
    tally = Tally(order, Selected())
    tally.problem = reason
    return conclude(tally)


def _usual_workers(order: Order) -> int:
    """A second process pays for its own start only on a long run."""
    is_long = order.fuzz or len(select(order).cases) > _MOST_CASES_FOR_ONE_WORKER
    return min(2, os.cpu_count() or 1) if is_long else 1


def baseline_for(order: Order) -> Baseline | None:
    if order.baseline is None or (order.update_baseline and not Path(order.baseline).exists()):
        return None
    return read_baseline(Path(order.baseline))


def _update_baseline(tally: Tally, file: str) -> Report:
    """Write the baseline and judge the run by it, or else leave it alone and give no verdict."""
    if (reason := why_no_verdict(tally)) is not None:
        tally.problem = f"{tally.stopped or reason}\nThe baseline was not updated."
        return conclude(tally)
    old, before = tally.gate.baseline, conclude(tally)
    new = baseline_of(before, old)
    try:
        write_baseline(new, Path(file))
    except BaselineError as error:
        tally.problem = str(error)
        return conclude(tally)
    tally.gate = replace(tally.gate, baseline=new)
    report = conclude(tally)
    accepted = [f"Accepted: {m.message}." for m in mismatches(old, before)] if old else []
    baseline = BaselineReport(file=file, updated=True, mismatches=[])
    return report.model_copy(update={"baseline": baseline, "notes": [*accepted, *report.notes]})


def _run_session(tally: Tally, on_progress: OnProgress) -> None:
    done_before = len(tally.results)
    tally.new_session()
    with start_session(Plan(tally.order, tally.remaining(), Path.cwd())) as session:
        for event in session.events():
            tally.note(event)
            on_progress(len(tally.results), len(tally.selected.cases))
            if tally.over:
                break
        if tally.complete:
            session.let_finish()
        elif not tally.over and len(tally.results) == done_before:
            tally.problem = (
                f"The workers gave no result for {tally.remaining()[0]}. "
                f"pytest's last words were:\n{session.log()}"
            )
