"""Runs operations. Its log is the scenario of whatever goes wrong."""

from pathlib import Path

from kvconform.checks.model.store import Stores
from kvconform.driver.config import Config, Subject
from kvconform.driver.draft_model import DraftModel
from kvconform.driver.driver import Driver
from kvconform.driver.errors import UnmetPrecondition, Violation
from kvconform.ops.base import Measures, Op
from kvconform.results import Notes, Timeline


class Loop:
    """Applies operations to the managers of a case, by name. The first has the empty name."""

    def __init__(self, subject: Subject, notes: Notes | None = None) -> None:
        self.subject, self.notes = subject, notes or Notes()
        self.folder: Path | None = None
        self.stores = Stores()
        self._draft_model = DraftModel()
        self.configs: dict[str, Config] = {}
        self.drivers: dict[str, Driver] = {}
        self.log: list[Op] = []

    def start(self, config: Config, name: str = "") -> Driver:
        self.configs[name] = config
        self.notes.managers += 1
        driver = self.drivers[name] = Driver(self.subject, config, self.folder, self._draft_model)
        driver.goes_on_after = lambda violation: violation.is_passed_over(self.notes)
        return driver

    def unmet_precondition(self, op: Op) -> str | None:
        driver = self.drivers[op.manager]
        if driver.is_closed:
            return "the manager has been shut down"
        missing = next((name for name in op.requests() if name not in driver.live), None)
        return f"{missing!r} is not live" if missing else op.precondition(driver)

    def do(self, op: Op) -> Measures:
        if problem := self.unmet_precondition(op):
            raise UnmetPrecondition(f"step {len(self.log) + 1} ({op.op}): {problem}")
        self.log.append(op)
        measures = op.apply(self.drivers[op.manager])
        self.drivers[op.manager].poll()
        return measures

    def forget_history(self) -> None:
        """Drop the log and the past requests, for a run that is too long to keep in memory."""
        self.log.clear()
        for driver in self.drivers.values():
            driver.admitted.clear()


class Failure(Exception):
    """A violation, with what led to it."""

    def __init__(self, violation: Violation, loop: Loop, timeline: Timeline | None) -> None:
        self.violation, self.loop, self.timeline = violation, loop, timeline
