"""The cases of the spec's chapter "Events"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import reports
from kvconform.suite.chapters import check

CHAPTER = reports.EVENTS


def test_events(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
