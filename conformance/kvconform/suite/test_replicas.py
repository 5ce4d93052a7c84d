"""The cases of the spec's chapter "Replicas"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import serving
from kvconform.suite.chapters import check

CHAPTER = serving.REPLICAS


def test_replicas(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
