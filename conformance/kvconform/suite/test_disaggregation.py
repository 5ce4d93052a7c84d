"""The cases of the spec's chapter "Disaggregation"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import serving
from kvconform.suite.chapters import check

CHAPTER = serving.DISAGGREGATION


def test_disaggregation(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
