"""The cases of the spec's chapter "Calls"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import core
from kvconform.suite.chapters import check

CHAPTER = core.CALLS


def test_calls(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
