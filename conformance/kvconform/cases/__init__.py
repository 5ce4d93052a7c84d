"""The cases, in a module for each chapter of the spec."""

from functools import cache
from importlib import import_module

from kvconform.cases.registry import REGISTERED
from kvconform.engine.case import Case
from kvconform.scenario import golden_cases

__all__ = ["catalog"]

_CHAPTERS = (
    "paging",
    "prefixes",
    "partial",
    "scopes",
    "probes",
    "eviction",
    "policies",
    "hybrid",
    "snapshots",
    "conversations",
    "reports",
    "connector",
)


@cache
def catalog() -> list[Case]:
    """Every case of the default run, in a fixed order."""
    for chapter in _CHAPTERS:
        import_module(f"{__name__}.{chapter}")
    return [*REGISTERED, *golden_cases()]
