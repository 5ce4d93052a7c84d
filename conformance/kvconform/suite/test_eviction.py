"""The cases of the spec's chapter "Eviction order"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import reuse
from kvconform.suite.chapters import check

CHAPTER = reuse.EVICTION


def test_eviction(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
