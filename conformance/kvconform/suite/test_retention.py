"""The cases of the spec's chapter "Retention"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import retention
from kvconform.suite.chapters import check

CHAPTER = retention.RETENTION


def test_retention(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
