"""Ends a worker together with all that it has started."""

import os
import signal
from contextlib import suppress

import psutil

MARK = "KVCONFORM_WORKER"
"""Set to the worker's process id. It is inherited by those that leave its process group, too."""


def kill_worker(pid: int) -> None:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != pid and process.environ().get(MARK) == str(pid):
                process.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
