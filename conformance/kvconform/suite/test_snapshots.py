"""The cases of the spec's chapter "Minimum snapshots"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import hybrid
from kvconform.suite.chapters import check

CHAPTER = hybrid.SNAPSHOTS


def test_snapshots(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
