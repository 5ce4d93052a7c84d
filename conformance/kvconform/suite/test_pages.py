"""The cases of the spec's chapter "Pages"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import core
from kvconform.suite.chapters import check

CHAPTER = core.PAGES


def test_pages(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
