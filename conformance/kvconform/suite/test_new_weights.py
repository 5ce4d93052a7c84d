"""The cases of the spec's chapter "New weights"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import serving
from kvconform.suite.chapters import check

CHAPTER = serving.WEIGHTS


def test_new_weights(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
