"""The cases of the spec's chapter "A draft model's cache"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import models
from kvconform.suite.chapters import check

CHAPTER = models.DRAFT_MODELS


def test_draft_models(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
