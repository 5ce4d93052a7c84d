"""The pytest plugin. Every pytest run loads it, so it imports the suite only when it is used."""

import pytest

from kvconform.suite import options
from kvconform.suite.names import EXECUTOR, WORKER_INPUT


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_to(parser)


def pytest_configure(config: pytest.Config) -> None:
    if assignment := getattr(config, "workerinput", {}).get(WORKER_INPUT):
        from kvconform.suite.worker import start_worker

        config.pluginmanager.register(start_worker(config, *assignment), EXECUTOR)
    elif config.getoption("kv_impl") is not None:
        from kvconform.suite.session import Session

        config.pluginmanager.register(Session(config))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Gives each of the suite's test functions the selected cases of its chapter."""
    if metafunc.module.__name__.startswith(f"{__package__}.test_"):
        from kvconform.suite.chapters import parametrize

        parametrize(metafunc, metafunc.config.pluginmanager.get_plugin(EXECUTOR))
