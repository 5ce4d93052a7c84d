"""The plugin that gathers the results of a run, from xdist's workers or from this process."""

import pickle
from collections.abc import Callable
from contextlib import ExitStack
from queue import SimpleQueue
from typing import TYPE_CHECKING

import pytest

from kvconform.gate.messages import Message
from kvconform.gate.progress import Progress
from kvconform.suite.executor import Executor
from kvconform.suite.names import EXECUTOR, WORKER_INPUT
from kvconform.suite.outcomes import failure_text
from kvconform.suite.supervision import WorkerProcess

if TYPE_CHECKING:
    from xdist.workermanage import WorkerController

_ANY_NUMBER = 10**9


class Controller:
    def __init__(self, progress: Progress, on_result: Callable[[], None] = lambda: None) -> None:
        self._progress = progress
        self._on_result = on_result
        self._workers: dict[WorkerController, WorkerProcess] = {}
        self._messages: SimpleQueue[tuple[WorkerProcess, bytes]] = SimpleQueue()
        """Filled by execnet's threads, and emptied in pytest's hooks."""
        self._crashed_in: str | None = None

    def pytest_configure(self, config: pytest.Config) -> None:
        progress = self._progress
        if config.getoption("tx", []) and not config.option.collectonly:
            # `Progress` decides when a run has lost too many workers.
            config.option.maxworkerrestart = config.option.maxworkerrestart or str(_ANY_NUMBER)
        else:
            selected = progress.selected.only(progress.remaining())
            executor = Executor(config, progress.arguments, selected, progress.gate, progress.note)
            config.pluginmanager.register(executor, EXECUTOR)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: "WorkerController") -> None:
        worker = self._workers[node] = WorkerProcess(node.gateway)
        channel = node.gateway.newchannel()
        channel.setcallback(lambda message: self._messages.put((worker, message)))
        assignment = pickle.dumps((self._progress.arguments, worker.surroundings))
        node.workerinput[WORKER_INPUT] = assignment, channel

    def pytest_runtest_logstart(self) -> None:
        self._stop_if_due()

    def pytest_runtest_logfinish(self) -> None:
        self._read_messages()
        self._on_result()
        self._stop_if_due()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: "WorkerController", error: object) -> None:
        self._read_messages()
        worker = self._workers.get(node)
        if worker and error and not self._is_stopping:
            death = self._workers.pop(node).bury()
            self._crashed_in = death.case
            self._progress.note(death)
        self._stop_if_due()

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, report: pytest.TestReport) -> None:
        """Shows our finding in place of xdist's note that a worker has crashed."""
        if result := self._progress.results.get(self._crashed_in or ""):
            result = self._progress.gate.apply(result)
            report.longrepr = failure_text(result)
            if result.outcome == "known_failure":
                report.outcome = "skipped"
                report.wasxfail = result.reason

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # pytest stops with subclasses of it, and with `pytest.exit`.
        if excinfo.type is KeyboardInterrupt:
            self._progress.problem = "The run was interrupted."

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        """Ends the workers before xdist does, which would not say how they have exited."""
        with ExitStack() as stack:
            for worker in self._workers.values():
                stack.callback(worker.kill)
            self._read_messages()
            for worker in self._workers.values():
                if not self._is_stopping and (death := worker.let_exit()):
                    self._progress.note(death)

    @property
    def _is_stopping(self) -> bool:
        return self._progress.is_cut_short or self._progress.wants_debugger

    def _read_messages(self) -> None:
        """Workers run ahead. What they have done after the reason to stop does not count."""
        while not (self._messages.empty() or self._is_stopping):
            worker, pickled = self._messages.get()
            message: Message = pickle.loads(pickled)
            worker.note(message)
            self._progress.note(message)

    def _stop_if_due(self) -> None:
        if self._is_stopping:
            pytest.exit("kvconform has stopped the run.")
