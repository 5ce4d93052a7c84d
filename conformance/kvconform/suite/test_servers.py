"""The cases of the spec's chapter "Servers"."""

import pytest

from kvconform.server.case import ServerCase
from kvconform.spec import server
from kvconform.suite.chapters import check

CHAPTER = server.SERVERS


def test_servers(case: ServerCase, request: pytest.FixtureRequest) -> None:
    check(case, request)
