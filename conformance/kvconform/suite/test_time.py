"""The cases of the spec's chapter "Time"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import clock
from kvconform.suite.chapters import check

CHAPTER = clock.TIME


def test_time(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
