"""The cases of the spec's chapter "The probe"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import reuse
from kvconform.suite.chapters import check

CHAPTER = reuse.PROBES


def test_probes(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
