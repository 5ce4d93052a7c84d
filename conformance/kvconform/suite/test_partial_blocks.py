"""The cases of the spec's chapter "Partial blocks"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import reuse
from kvconform.suite.chapters import check

CHAPTER = reuse.PARTIAL


def test_partial_blocks(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
