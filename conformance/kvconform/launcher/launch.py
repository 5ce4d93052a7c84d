"""A whole run, from the order to the report."""

from collections.abc import Callable
from pathlib import Path

from kvconform.launcher.order import Order, UsageError
from kvconform.launcher.selection import Selected, select
from kvconform.launcher.session import start_session
from kvconform.launcher.tally import Tally
from kvconform.launcher.verdict import conclude
from kvconform.launcher.workspace import Plan
from kvconform.report.model import Report

__all__ = ["launch", "no_verdict"]

OnProgress = Callable[[int, int], None]
"""Told how many cases are done, and out of how many."""


def launch(order: Order, on_progress: OnProgress) -> Report:
    """Bad arguments, a bad adapter and Ctrl-C all give a report too, with the verdict `broken`."""
    try:
        order.check()
        tally = Tally(order, select(order))
    except UsageError as error:
        return no_verdict(order, str(error))
    try:
        # pytest-xdist replaces a dead worker, but can itself fall over when two die at once.
        while not tally.over:
            _run_session(tally, on_progress)
    except KeyboardInterrupt:
        tally.problem = "The run was interrupted."
    return conclude(tally)


def no_verdict(order: Order, reason: str) -> Report:
    """The report of a run in which no case has run."""
    tally = Tally(order, Selected())
    tally.problem = reason
    return conclude(tally)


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
