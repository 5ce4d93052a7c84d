"""The cases of the spec's chapter "Trees of drafts, and drafts on recurrent models"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import serving
from kvconform.suite.chapters import check

CHAPTER = serving.DRAFTS


def test_drafts(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
