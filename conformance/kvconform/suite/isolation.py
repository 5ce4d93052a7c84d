"""Sets a worker's process up so that a crash or a hang can be explained, and leaves nothing."""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from kvconform.suite.processes import MARK, kill_worker

OUTPUT_BYTES = 4000
_POLL_SECONDS = 0.2


class Surroundings(NamedTuple):
    """What a worker on the controller's machine shares with it. The files outlast the worker."""

    stacks: Path
    """Where faulthandler writes."""
    output: Path
    controller: int

    @classmethod
    def in_folder(cls, folder: Path) -> "Surroundings":
        files = folder / "stacks", folder / "output"
        for file in files:
            file.touch()
        return cls(*files, os.getpid())


def isolate(surroundings: Surroundings) -> None:
    # Ctrl-C is for the controller. In a worker it would look like the adapter's fault.
    os.setsid()
    os.environ[MARK] = str(os.getpid())
    threading.Thread(target=_die_with, args=[surroundings.controller], daemon=True).start()


def send_output_to(descriptor: int) -> None:
    for stream in sys.stdout, sys.stderr:
        stream.flush()
    for standard in 1, 2:
        os.dup2(descriptor, standard)
    sys.stdout = sys.stderr  # The one that xdist has left is buffered, which a crash would lose.


@contextmanager
def deadline(stacks: IO[str], seconds: float) -> Iterator[None]:
    # faulthandler's watchdog needs no GIL, so it also ends a hang inside an extension.
    faulthandler.enable(stacks)
    faulthandler.dump_traceback_later(seconds, exit=True, file=stacks)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def tail(file: Path, limit: int) -> str:
    with file.open("rb") as content:
        content.seek(max(0, file.stat().st_size - limit))
        return content.read(limit).decode(errors="replace").strip()


def _die_with(controller: int) -> None:
    while os.getppid() == controller:
        time.sleep(_POLL_SECONDS)
    kill_worker(os.getpid())
