"""The cases of the spec's chapter "A budget in bytes"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import models
from kvconform.suite.chapters import check

CHAPTER = models.BUDGETS


def test_budgets(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
