"""Calibrates a server once, and runs cases on it."""

from collections.abc import Iterator
from contextlib import nullcontext

from kvconform.gate.arguments import Arguments
from kvconform.gate.messages import Ended, Finished, Loaded
from kvconform.gate.ownership import baseline_for
from kvconform.server.calibration import calibrate
from kvconform.server.case import ServerCase
from kvconform.server.runner import Diagnosis, Runner
from kvconform.suite.harness import Deadline


class ServerHarness:
    def __init__(self, arguments: Arguments, deadline: Deadline = nullcontext) -> None:
        """Raises `LoadError`."""
        self._arguments, self._deadline = arguments, deadline
        with deadline(arguments.load_timeout):
            warm_up = arguments.load_timeout / 2
            server = calibrate(arguments.impl, arguments.options, arguments.timeout, warm_up)
        baseline = baseline_for(arguments)
        self._known_failures = baseline.entries if baseline else {}
        self._runner = Runner(server, arguments.seed)
        self._outside_any_case = self._runner.check_after_calibration()
        name = f"server ({server.family.name} canary)"
        self.loaded = Loaded(name, server.version, sorted(server.features), None, server.warnings)

    def run(self, case: ServerCase, *, is_from_file: bool) -> Iterator[Finished]:
        diagnosis: Diagnosis = "repeat" if is_from_file else "shrink"
        if self._arguments.update_baseline or case.id in self._known_failures:
            diagnosis = "none"  # Replays take time, and may bring a buggy server down.
        with self._deadline(self._arguments.timeout * case.timeout_factor):
            result = self._runner.run(case, diagnosis)
        yield Finished(result)

    def finish(self) -> Ended:
        return Ended({}, self._outside_any_case)
