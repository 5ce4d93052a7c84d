"""The cases of the spec's chapter "First states"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import serving
from kvconform.suite.chapters import check

CHAPTER = serving.STATES


def test_first_states(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
