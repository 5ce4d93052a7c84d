"""A whole run, from the arguments to the report."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from kvconform.gate.arguments import Arguments, UsageError
from kvconform.gate.baseline import BaselineError
from kvconform.gate.ending import finish, no_verdict
from kvconform.gate.messages import LoadFailed
from kvconform.gate.ownership import baseline_for, require_same_run
from kvconform.gate.progress import Progress
from kvconform.gate.selection import select
from kvconform.loading import LoadError
from kvconform.report.model import Report
from kvconform.suite.harness import Harness
from kvconform.suite.pool import Pool

_MOST_CASES_FOR_ONE_WORKER = 1000

Meter = Callable[[], AbstractContextManager[Callable[[int, int], None]]]
"""Gives a function that is told how many cases are done, and out of how many."""


def launch(arguments: Arguments, meter: Meter) -> Report:
    """Bad arguments, a bad adapter and Ctrl-C all give a report too, with the verdict `broken`."""
    has_workers = not arguments.pdb and arguments.workers != 0
    with Pool(captures=arguments.captures) if has_workers else nullcontext() as pool:
        try:
            arguments.check()
            arguments = replace(arguments, workers=_workers(arguments) if pool else 0)
            baseline = baseline_for(arguments)
            require_same_run(baseline, arguments)
            progress = Progress(arguments, select(arguments, baseline), baseline)
        except (UsageError, BaselineError) as error:
            return no_verdict(arguments, str(error))
        if pool:
            with _interruptible(progress):
                _run_in_workers(progress, pool, meter)
    if progress.wants_debugger or not pool:
        with _interruptible(progress):
            _run_here(progress)
    return finish(progress)


@contextmanager
def _interruptible(progress: Progress) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        progress.problem = "The run was interrupted."


def _workers(arguments: Arguments) -> int:
    """A second process pays for its own start only on a long run."""
    if arguments.workers:
        return arguments.workers
    is_long = arguments.fuzz or len(select(arguments).cases) > _MOST_CASES_FOR_ONE_WORKER
    return min(2, os.cpu_count() or 1) if is_long else 1


def _run_in_workers(progress: Progress, pool: Pool, meter: Meter) -> None:
    with meter() as show:
        for news in pool.news(progress.arguments, progress.selected.cases):
            progress.note(news)
            show(len(progress.results), len(progress.selected.cases))
            if progress.is_cut_short or progress.wants_debugger:
                break


def _run_here(progress: Progress) -> None:
    """With no isolation and no time-out, and with the terminal left to the adapter."""
    try:
        harness = Harness(progress.arguments)
    except (LoadError, UsageError) as error:
        progress.note(LoadFailed(str(error)))
        return
    progress.note(harness.loaded)
    for case in [] if progress.is_cut_short else progress.remaining():
        for news in harness.run(case):
            progress.note(news)
        result = progress.results[case]
        has_failed = progress.gate.apply(result).outcome == "failed"
        if progress.arguments.pdb and has_failed and result.findings:
            from kvconform.diagnose.debugging import debug

            debug(progress.selected.cases[case], harness.subject, result.findings[0])
        if progress.is_cut_short:
            break
    progress.note(harness.finish())
