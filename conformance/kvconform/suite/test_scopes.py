"""The cases of the spec's chapter "Scopes and media"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import reuse
from kvconform.suite.chapters import check

CHAPTER = reuse.SCOPES


def test_scopes(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
