"""`pytest --kv-impl`: begins the run, and ends it with the report and the verdict."""

from pathlib import Path

import pytest

from kvconform.gate.arguments import Arguments, UsageError
from kvconform.gate.baseline import BaselineError
from kvconform.gate.publishing import claim_folder, publish
from kvconform.gate.runs import begin, finish
from kvconform.report.console import PlainConsole
from kvconform.report.terminal import show
from kvconform.suite.controller import Controller
from kvconform.suite.options import arguments_of

_NO_VERDICT = 2


class Session:
    def __init__(self, config: pytest.Config) -> None:
        self._folder = Path(config.option.kv_report) if config.option.kv_report else None
        self._config = config
        try:
            if self._folder and not config.option.collectonly:
                inputs = Arguments(config.option.kv_impl, scenarios=config.option.kv_scenarios)
                claim_folder(self._folder, inputs)
            self._progress = begin(arguments_of(config))
        except (UsageError, BaselineError, OSError) as error:
            pytest.exit(str(error), _NO_VERDICT)
        config.pluginmanager.register(Controller(self._progress))

    def pytest_sessionstart(self) -> None:
        """The executor stops in the backend's call. pytest would then stop in the suite's too."""
        if debugger := self._config.pluginmanager.get_plugin("pdbinvoke"):
            self._config.pluginmanager.unregister(debugger)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._config.option.collectonly:
            return
        try:
            report, folder = publish(finish(self._progress), self._folder)
        except OSError as error:
            pytest.exit(str(error), _NO_VERDICT)
        # The verdict is the last line, after pytest's own summary.
        self._config.add_cleanup(lambda: show(report, PlainConsole(), PlainConsole(), folder))
        # A pass leaves the failures of other tests standing, but not those that a baseline took.
        if report.exit_status or self._progress.arguments.update_baseline:
            session.exitstatus = report.exit_status
