"""One pytest session, sealed off from the user's own pytest set-up."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvconform.launcher.journal import Event, Journal
from kvconform.launcher.workspace import Plan, Workspace, tail

POLL_SECONDS = 0.05
EXIT_SECONDS = 3
START_SECONDS = 60

PLUGINS = ("xdist.plugin", "kvconform.launcher.plugin")
# `warnings` would import the module of an adapter's warning class in the controller. The others
# take over streams and hooks that the worker sets itself, cost time in each case, or leave files.
UNWANTED_PLUGINS = (
    "cacheprovider",
    "capture",
    "faulthandler",
    "logging",
    "threadexception",
    "tmpdir",
    "unraisableexception",
    "warnings",
)


class Session:
    def __init__(self, process: "subprocess.Popen[bytes]", workspace: Workspace) -> None:
        self._process = process
        self._workspace = workspace

    def events(self) -> Iterator[Event]:
        """Follow the journal until pytest ends, or is silent for longer than any deadline."""
        arguments = self._workspace.plan().arguments
        patience = max(arguments.timeout, arguments.load_timeout) + START_SECONDS
        journal = Journal(self._workspace.journal)
        last_heard = time.monotonic()
        while True:
            ended = self._process.poll() is not None
            for event in journal.news():
                yield event
                last_heard = time.monotonic()
            if ended or time.monotonic() - last_heard > patience:
                return
            time.sleep(POLL_SECONDS)

    def let_finish(self) -> None:
        """Give the workers a moment to run their exit handlers."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)

    def log(self) -> str:
        return tail(self._workspace.pytest_log)


@contextmanager
def start_session(plan: Plan) -> Iterator[Session]:
    """On the way out, every process of the session is killed and its files are removed."""
    with tempfile.TemporaryDirectory(prefix="kvconform-", ignore_cleanup_errors=True) as root:
        workspace = Workspace(Path(root))
        workspace.prepare(plan)
        with (
            workspace.pytest_log.open("wb") as log,
            subprocess.Popen(
                _command(plan),
                cwd=root,
                env=_environment(),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                # Ctrl-C is for the launcher. In a worker it would look like the adapter's fault.
                start_new_session=True,
            ) as process,
        ):
            try:
                yield Session(process, workspace)
            finally:
                kill_group(process.pid)


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _command(plan: Plan) -> list[str]:
    command = [sys.executable, "-m", "pytest", "test_suite.py", "-c", "pytest.ini", "--noconftest"]
    command += [f"-p{name}" for name in PLUGINS]
    command += [f"-pno:{name}" for name in UNWANTED_PLUGINS]
    command += [f"--numprocesses={min(plan.arguments.workers or 1, len(plan.cases))}"]
    command += ["--maxschedchunk=1"] if plan.arguments.fuzz else []
    # It is the launcher that gives up on an adapter that keeps dying.
    command += [f"--max-worker-restart={len(plan.cases)}"]
    return [*command, "--assert=plain", "--tb=short", "-qq"]


def _environment() -> dict[str, str]:
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    # The session starts in another folder, so relative entries would come to mean something else.
    search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return inherited | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONOPTIMIZE": str(sys.flags.optimize or ""),
        "PYTHONPATH": search_path,
    }
