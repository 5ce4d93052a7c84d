"""The cases of the spec's chapter "Commit policies"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import reuse
from kvconform.suite.chapters import check

CHAPTER = reuse.POLICIES


def test_policies(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
