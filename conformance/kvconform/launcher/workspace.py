"""The private temporary folder through which the processes of one pytest session talk."""

import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kvconform.launcher.arguments import Arguments

TAIL_BYTES = 2000


@dataclass(frozen=True)
class Plan:
    arguments: Arguments
    cases: Sequence[str]
    folder: Path
    """Where the user ran the command."""


@dataclass(frozen=True)
class Workspace:
    root: Path

    @property
    def journal(self) -> Path:
        return self.root / "journal"

    @property
    def pytest_log(self) -> Path:
        return self.root / "pytest.log"

    def output(self, worker: str) -> Path:
        return self.root / f"{worker}.output"

    def stacks(self, worker: str) -> Path:
        return self.root / f"{worker}.stacks"

    def prepare(self, plan: Plan) -> None:
        (self.root / "plan").write_bytes(pickle.dumps(plan))
        (self.root / "pytest.ini").write_text("[pytest]\n")
        # pytest lists every folder on the way to a test file, so the file lives here.
        (self.root / "test_suite.py").write_text(
            "from kvconform.launcher.plugin import test_case\n"
        )
        self.journal.touch()

    def plan(self) -> Plan:
        plan: Plan = pickle.loads((self.root / "plan").read_bytes())
        return plan


def tail(path: Path, limit: int = TAIL_BYTES) -> str:
    """The end of a text file, or nothing if there is no such file."""
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - limit))
        return file.read().decode(errors="replace").strip()
