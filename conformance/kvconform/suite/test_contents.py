"""The cases of the spec's chapter "Contents"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import core
from kvconform.suite.chapters import check

CHAPTER = core.CONTENTS


def test_contents(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
