"""Calls the command line in a fork of a process that has imported it, which saves a second a call.

A fork has the folder, the variables and the output of a real command, and leaves the test's alone.
"""

import multiprocessing
import os
import sys
from pathlib import Path
from tempfile import NamedTemporaryFile

ROOT = Path(__file__).parent.parent
_OF_THE_TESTS = [ROOT / name for name in ("tests", "tools", "examples")]

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["kvconform.cli.running"])


def call(arguments, folder, environment, timeout):
    """Returns the exit status, and all that was printed."""
    with NamedTemporaryFile("r") as output:
        process = _FORKS.Process(target=_main, args=[arguments, folder, environment, output.name])
        process.start()
        try:
            process.join(timeout)
        finally:
            process.kill()
        return process.exitcode, output.read()


def _main(arguments, folder, environment, output):
    from kvconform.cli import main

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    for standard in (1, 2):
        os.dup2(descriptor, standard)
    added = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:] = [*added, *(entry for entry in sys.path if not _is_of_the_tests(Path(entry)))]
    sys.argv = ["kvconform", *arguments]
    main()


def _is_of_the_tests(path):
    return path == ROOT or any(path.is_relative_to(folder) for folder in _OF_THE_TESTS)
