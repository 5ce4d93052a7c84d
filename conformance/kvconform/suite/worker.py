"""A worker's program. It is sent the arguments, then one case id at a time, and at last `None`."""

import faulthandler
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection

from kvconform.driver.threads import exit_on_thread_errors
from kvconform.gate.arguments import UsageError
from kvconform.gate.messages import AtBreakpoint, LoadFailed
from kvconform.loading import LoadError
from kvconform.suite.harness import Harness
from kvconform.suite.processes import MARK, kill_worker


def main() -> None:
    channel, lifeline, stacks = map(int, sys.argv[1:])
    for descriptor in channel, lifeline, stacks:
        os.set_inheritable(descriptor, False)
    launcher = Connection(channel)
    os.environ[MARK] = str(os.getpid())
    faulthandler.enable(stacks)
    threading.Thread(target=_die_with_launcher, args=[lifeline], daemon=True).start()
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        sys.breakpointhook = lambda *_, **__: _hand_over(launcher)
    try:
        harness = Harness(launcher.recv(), partial(_deadline, stacks))
    except (LoadError, UsageError) as error:
        launcher.send(LoadFailed(str(error)))
        return
    launcher.send(harness.loaded)
    while (case_id := launcher.recv()) is not None:
        for news in harness.run(case_id):
            launcher.send(news)
    ended = harness.finish()
    exit_on_thread_errors()  # Python now waits for the backend's threads.
    launcher.send(ended)


@contextmanager
def _deadline(stacks: int, seconds: float) -> Iterator[None]:
    # faulthandler's watchdog needs no GIL, so it also ends a hang inside an extension.
    faulthandler.dump_traceback_later(seconds, exit=True, file=stacks)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _die_with_launcher(lifeline: int) -> None:
    os.read(lifeline, 1)  # The launcher holds the other end, and never writes to it.
    kill_worker(os.getpid())


def _hand_over(launcher: Connection) -> None:
    launcher.send(AtBreakpoint())
    threading.Event().wait()
