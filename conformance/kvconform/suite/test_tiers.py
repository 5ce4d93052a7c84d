"""The cases of the spec's chapter "Tiers"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import tiers
from kvconform.suite.chapters import check

CHAPTER = tiers.TIERS


def test_tiers(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
