"""The cases of the spec's chapter "Connectors"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import connector
from kvconform.suite.chapters import check

CHAPTER = connector.CONNECTORS


def test_connectors(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
