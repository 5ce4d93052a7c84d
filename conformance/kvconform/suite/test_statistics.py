"""The cases of the spec's chapter "Statistics"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import reports
from kvconform.suite.chapters import check

CHAPTER = reports.STATISTICS


def test_statistics(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
