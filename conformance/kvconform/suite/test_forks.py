"""The cases of the spec's chapter "Forks"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import serving
from kvconform.suite.chapters import check

CHAPTER = serving.FORKS


def test_forks(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
