"""The cases of the spec's chapter "A backend's own store"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import connector
from kvconform.suite.chapters import check

CHAPTER = connector.STORES


def test_stores(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
