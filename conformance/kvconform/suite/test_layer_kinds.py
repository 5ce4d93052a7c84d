"""The cases of the spec's chapter "Layer kinds"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import hybrid
from kvconform.suite.chapters import check

CHAPTER = hybrid.LAYERS


def test_layer_kinds(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
