"""The cases of the spec's chapter "Prefix reuse"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import reuse
from kvconform.suite.chapters import check

CHAPTER = reuse.PREFIXES


def test_prefix_reuse(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
