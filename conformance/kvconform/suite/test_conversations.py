"""The cases of the spec's chapter "Conversations"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import hybrid
from kvconform.suite.chapters import check

CHAPTER = hybrid.CONVERSATIONS


def test_conversations(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
