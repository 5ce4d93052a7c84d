"""The pytest side: one test, parametrized over the plan, and word of every dead worker."""

import os
import subprocess
import threading
from typing import TYPE_CHECKING, Any

import pytest

from kvconform.launcher.journal import Died, Journal
from kvconform.launcher.session import kill_group
from kvconform.launcher.workspace import Workspace, tail

if TYPE_CHECKING:
    from kvconform.launcher.worker import Worker

STACKS_BYTES = 1_000_000


def test_case(worker: "Worker", case_id: str) -> None:
    """The outcome goes to the journal. pytest only deals out the cases."""
    worker.run(case_id)


@pytest.fixture(scope="session")
def worker(pytestconfig: pytest.Config, worker_id: str) -> "Worker":
    from kvconform.launcher.worker import Worker  # The controller has no use for the engine.

    return Worker(worker_id, Workspace(pytestconfig.rootpath))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    cases = Workspace(metafunc.config.rootpath).plan().cases
    metafunc.parametrize("case_id", cases, ids=map(str, range(len(cases))))


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        threading.Thread(target=_die_with_launcher, daemon=True).start()


def pytest_testnodedown(node: Any, error: object) -> None:
    if error is not None:
        workspace = Workspace(node.config.rootpath)
        name = node.gateway.id
        status = _exit_status(node)
        stacks = tail(workspace.stacks(name), STACKS_BYTES)
        Journal(workspace.journal).append(Died(name, status, stacks, tail(workspace.output(name))))


def _die_with_launcher() -> None:
    # The launcher holds the other end of this pipe and never writes to it.
    os.read(0, 1)
    kill_group(os.getpid())


def _exit_status(node: Any) -> int | None:
    # execnet has no public way to ask, and a finding can do without the answer.
    try:
        return int(node.gateway._io.popen.wait(timeout=2))
    except (AttributeError, subprocess.TimeoutExpired):
        return None
