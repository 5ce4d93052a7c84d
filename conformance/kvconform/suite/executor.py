"""The plugin that runs the cases, in a process that may import the adapter."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import nullcontext

import pytest

from kvconform.diagnose.debugging import debug
from kvconform.gate.arguments import Arguments
from kvconform.gate.expectations import Gate
from kvconform.gate.messages import Collected, Failing, Finished, LoadFailed, Message, Started
from kvconform.gate.selection import AnyCase, Selected
from kvconform.loading import LoadError
from kvconform.results import CaseResult
from kvconform.server.case import ServerCase
from kvconform.sim.case import Case
from kvconform.suite.harness import Deadline, Harness
from kvconform.suite.outcomes import end_test
from kvconform.suite.server_harness import ServerHarness


class Executor:
    def __init__(
        self,
        config: pytest.Config,
        arguments: Arguments,
        selected: Selected,
        gate: Gate,
        send: Callable[[Message], None],
        deadline: Deadline = nullcontext,
    ) -> None:
        self.cases = list(selected.cases.values())
        self._places = {case.id: place for place, case in enumerate(self.cases)}
        self._config = config
        self._arguments = arguments
        self._files = selected.files
        self._gate = gate
        self._send = send
        self._deadline = deadline
        self._harness: Harness | ServerHarness | None = None

    def check(self, case: AnyCase) -> None:
        __tracebackhide__ = True
        if self._harness is None:
            pytest.skip("the subject has not loaded")
        self._send(Started(case.id))
        for message in self._run(case):
            self._send(message)
        assert isinstance(message, Finished)
        result = self._gate.apply(message.result)
        if self._arguments.pdb and result.outcome == "failed" and result.findings:
            self._debug(case, result)
        end_test(result)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        # pytest would skip the test of a chapter that has no selected case, and count that.
        items[:] = [item for item in items if _case_of(item) or not _is_of_the_suite(item)]
        items.sort(key=self._place_in_catalog)
        yield

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._send(Collected([case.id for case in _cases_of(session.items)]))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if session.config.option.collectonly or not _cases_of(session.items):
            return (yield)
        try:
            kind = ServerHarness if self._arguments.is_for_a_server else Harness
            self._harness = kind(self._arguments, self._deadline)
        except LoadError as error:
            # The controller ends the run. xdist may yet write to this worker, so it stays.
            self._send(LoadFailed(str(error)))
            return (yield)
        self._send(self._harness.loaded)
        try:
            return (yield)
        finally:
            self._send(self._harness.finish())

    def _run(self, case: AnyCase) -> Iterator[Failing | Finished]:
        is_from_file = case.id in self._files
        if isinstance(case, ServerCase):
            assert isinstance(self._harness, ServerHarness)
            return self._harness.run(case, is_from_file=is_from_file)
        assert isinstance(self._harness, Harness)
        return self._harness.run(case, is_from_file=is_from_file)

    def _place_in_catalog(self, item: pytest.Item) -> int:
        """The catalog begins with the plainest cases, whose failures are the easiest to read."""
        case = _case_of(item)
        return self._places[case.id] if case else -1

    def _debug(self, case: AnyCase, result: CaseResult) -> None:
        assert isinstance(self._harness, Harness)
        assert isinstance(case, Case)
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        if capture:
            capture.suspend(in_=True)
        try:
            debug(case, self._harness.subject, result)
        finally:
            if capture:
                capture.resume()


def _is_of_the_suite(item: pytest.Item) -> bool:
    is_function = isinstance(item, pytest.Function)
    return is_function and item.module.__name__.startswith(f"{__package__}.")  # type: ignore[attr-defined]


def _case_of(item: pytest.Item) -> AnyCase | None:
    case = item.callspec.params["case"] if _is_of_the_suite(item) else None  # type: ignore[attr-defined]
    return case if isinstance(case, AnyCase) else None


def _cases_of(items: Sequence[pytest.Item]) -> list[AnyCase]:
    return list(filter(None, map(_case_of, items)))
