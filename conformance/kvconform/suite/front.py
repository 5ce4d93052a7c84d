"""`kvconform run`: pytest on the suite alone, with nothing of the user's own pytest set-up."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from kvconform.gate.arguments import Arguments, UsageError
from kvconform.gate.baseline import BaselineError
from kvconform.gate.progress import Progress
from kvconform.gate.runs import begin, finish, no_verdict
from kvconform.gate.selection import select
from kvconform.report.model import Report
from kvconform.suite.controller import Controller
from kvconform.suite.names import RUN_FOLDER

Meter = Callable[[], AbstractContextManager[Callable[[int, int], None]]]
"""Gives a function that is told how many cases are done, and out of how many."""

_SUITE = Path(__file__).parent
_CASES_TO_A_WORKER = 50
"""With fewer cases than this, a further worker would not pay for its own start."""
_LEFT_OUT = "cacheprovider capture debugging faulthandler logging terminal warnings"
_LEFT_OUT += " threadexception tmpdir unraisableexception"
"""The plugins of pytest that would print, write files or come between the suite and a backend."""


def run(arguments: Arguments, meter: Meter) -> Report:
    """Run the suite. Bad arguments, a bad adapter and Ctrl-C give a report that is `broken`."""
    try:
        arguments.check()
        # This comes before `begin`, as `--fuzz` selects cases for each worker.
        arguments = replace(arguments, workers=_workers(arguments))
        if arguments.workers:
            _require_utf8([*sys.argv, str(Path.cwd())])
        progress = begin(arguments)
    except (UsageError, BaselineError) as error:
        return no_verdict(arguments, str(error))
    if arguments.workers:
        _run_in_workers(progress, meter)
    if progress.wants_debugger or not arguments.workers:
        progress.wants_debugger = False
        _pytest(Controller(progress))
    return finish(progress)


def _workers(arguments: Arguments) -> int:
    if arguments.pdb:
        return 0
    if arguments.workers is not None:
        return arguments.workers
    if arguments.is_for_a_server:
        return 1
    has_affinity = hasattr(psutil.Process, "cpu_affinity")
    cores = len(psutil.Process().cpu_affinity() or ()) if has_affinity else os.cpu_count() or 1
    if arguments.fuzz:
        return cores
    return max(1, min(cores, len(select(arguments).cases) // _CASES_TO_A_WORKER))


def _require_utf8(texts: Iterable[str]) -> None:
    """xdist sends the command line and the current folder between processes, as UTF-8 only."""
    for text in texts:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UsageError(
                f"{text!a} is not valid UTF-8, so it cannot be passed to a worker. "
                "Change it, or run with -n 0."
            ) from None


def _run_in_workers(progress: Progress, meter: Meter) -> None:
    total = len(progress.selected.cases)
    workers = min(progress.arguments.workers or 1, total)
    variables = {
        RUN_FOLDER: str(Path.cwd()),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONOPTIMIZE": str(sys.flags.optimize or ""),
    }
    with meter() as show, patch.dict(os.environ, variables), _away_from_the_users_files():
        controller = Controller(progress, lambda: show(len(progress.results), total))
        _pytest(controller, "-p", "xdist.plugin", f"--numprocesses={workers}", "--maxschedchunk=2")


@contextmanager
def _away_from_the_users_files() -> Iterator[None]:
    """A worker starts with `python -c`, so files in its folder could stand in for our modules."""
    folder = Path.cwd()
    os.chdir(_SUITE.anchor)
    try:
        yield
    finally:
        os.chdir(folder)


def _pytest(controller: Controller, *more: str) -> None:
    words = [str(_SUITE), f"--rootdir={_SUITE}", "-c", os.devnull, "--noconftest"]
    words += ["--assert=plain", "--import-mode=importlib", "-p", "kvconform.suite.plugin", *more]
    for name in _LEFT_OUT.split():
        words += ["-p", f"no:{name}"]
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
    with patch.dict(os.environ, variables):
        pytest.main(words, plugins=[controller])
