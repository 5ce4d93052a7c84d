"""The cases of the spec's chapter "Configuration"."""

import pytest

from kvconform.sim.case import Case
from kvconform.spec import config
from kvconform.suite.chapters import check

CHAPTER = config.CONFIGURATION


def test_configuration(case: Case, request: pytest.FixtureRequest) -> None:
    check(case, request)
