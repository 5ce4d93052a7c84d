"""Runs work in a forked child, which inherits the loaded suite and may hang or crash."""

import json
import os
import resource
import signal
import traceback
from collections.abc import Callable, Iterable
from typing import Any

_DATA_BYTES = 4 * 2**30
_WALL_SECONDS_PER_CPU_SECOND = 30


def limit_time(cpu_seconds: float) -> None:
    """End this process once it has used this much more CPU time.

    The limit on clock time is far longer, so that load on the machine does not look like a hang.
    """
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    signal.setitimer(signal.ITIMER_REAL, _WALL_SECONDS_PER_CPU_SECOND * cpu_seconds)


def in_child(work: Callable[[], Iterable[Any]]) -> tuple[list[Any], int]:
    """Run `work` in a child, and return the JSON values that it yielded and the exit code.

    If a signal ended the child, the code is that signal's number, negated.
    """
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            resource.setrlimit(resource.RLIMIT_DATA, (_DATA_BYTES, _DATA_BYTES))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            with os.fdopen(writing, "w") as pipe:
                for value in work():
                    print(json.dumps(value), file=pipe, flush=True)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        values = [json.loads(line) for line in pipe]
    return values, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
