"""Starts a server that only this machine can reach, and stops it with all that it has started."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

HOST = "127.0.0.1"
START_SECONDS = 300


@contextmanager
def server(
    command: Sequence[str], folder: str, variables: Mapping[str, str] | None = None
) -> Iterator[int]:
    """Start a server, and yield its port. `{port}` in the command or variables stands for that."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    log = log_of(folder, port)
    words = [word.replace("{port}", str(port)) for word in command]
    own = {name: value.replace("{port}", str(port)) for name, value in (variables or {}).items()}
    with log.open("w") as output:
        process = subprocess.Popen(
            words,
            stdout=output,
            stderr=output,
            cwd=folder,
            env=os.environ | own,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while not _answers(port):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{' '.join(words)} did not start:\n{log.read_text()[-20_000:]}")
            time.sleep(0.1)
        yield port
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def log_of(folder: str, port: int) -> Path:
    return Path(folder, f"{port}.log")


def _answers(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((HOST, port)) == 0
