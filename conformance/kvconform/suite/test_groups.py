"""The cases of the spec's chapter "Groups with blocks of their own"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import models
from kvconform.suite.chapters import check

CHAPTER = models.GROUPS


def test_groups(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
