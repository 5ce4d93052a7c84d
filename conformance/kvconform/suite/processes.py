"""Ends a worker together with all that it has started."""

import os
import signal
from contextlib import suppress

import psutil

MARK = "KVCONFORM_WORKER"
"""A variable that holds the worker's process id. Even a child in another process group has it."""


def kill_worker(pid: int) -> None:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != pid and process.environ().get(MARK) == str(pid):
                process.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
