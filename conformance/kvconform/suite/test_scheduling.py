"""The cases of the spec's chapter "Drafts, reserving ahead and reverting"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import tiers
from kvconform.suite.chapters import check

CHAPTER = tiers.SCHEDULING


def test_scheduling(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
