"""The controller's watch on one xdist worker: how it has died, and what it leaves behind."""

import subprocess
import threading
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from kvconform.gate.messages import Died, Ended, Finished, Loaded, Message, Started
from kvconform.suite.isolation import OUTPUT_BYTES, Surroundings, tail
from kvconform.suite.processes import kill_worker

if TYPE_CHECKING:
    from execnet import Gateway

_EXIT_SECONDS = 10
_STACKS_BYTES = 1_000_000


class WorkerProcess:
    def __init__(self, gateway: "Gateway") -> None:
        self._gateway = gateway
        self._case: str | None = None
        self._is_loading = True
        self._has_ended = False
        self.surroundings: Surroundings | None = None
        """`None` for a worker on another machine, of which xdist tells only that it is gone."""
        self._process: subprocess.Popen[bytes] | None = None
        if gateway.spec.popen and not gateway.spec.via:
            self._folder = TemporaryDirectory(prefix="kvconform-")
            self.surroundings = Surroundings.in_folder(Path(self._folder.name))
            self._process = gateway._io.popen  # type: ignore[attr-defined]
            threading.Thread(target=self._kill_helpers_at_its_death, daemon=True).start()

    def note(self, message: Message) -> None:
        match message:
            case Loaded():
                self._is_loading = False
            case Started(case):
                self._case = case
            case Finished():
                self._case = None
            case Ended():
                self._has_ended = True

    def bury(self) -> Died:
        """Find out how a worker that xdist has lost died, and end what it has left running."""
        death = self._death(self._wait())
        self.kill()
        return death

    def let_exit(self) -> Died | None:
        """Gives the backend's exit handlers a moment, and says if the process has died in them."""
        if not (self._has_ended and self._process):
            return None
        self._gateway.exit()
        status = self._wait()
        return self._death(status) if status else None

    def kill(self) -> None:
        if self._process:
            kill_worker(self._process.pid)
            self._process.kill()  # It may not have made its own process group yet.
            self._process.wait()
            self._folder.cleanup()

    def _wait(self) -> int | None:
        try:
            return self._process.wait(_EXIT_SECONDS) if self._process else None
        except subprocess.TimeoutExpired:
            return None

    def _death(self, status: int | None) -> Died:
        files = self.surroundings
        stacks = tail(files.stacks, _STACKS_BYTES) if files else ""
        output = tail(files.output, OUTPUT_BYTES) if files else ""
        return Died(status, stacks, output, self._case, self._is_loading, self._has_ended)

    def _kill_helpers_at_its_death(self) -> None:
        """xdist notices a death when the worker's pipe closes, which a forked helper prevents."""
        assert self._process
        self._process.wait()
        kill_worker(self._process.pid)
