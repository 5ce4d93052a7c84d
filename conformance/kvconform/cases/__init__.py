"""The cases, in a module for each chapter of the spec."""

from functools import cache
from importlib import import_module

from kvconform.cases.config import config_cases
from kvconform.cases.parity import parity_cases
from kvconform.cases.registry import REGISTERED
from kvconform.engine.case import Case
from kvconform.scenario import golden_cases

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
    "transfers",
    "separation",
    "tiers",
    "scheduling",
    "interleavings",
)


@cache
def catalog() -> list[Case]:
    """Every case of the default run, in a fixed order."""
    from kvconform.fuzz.walks import walk_cases  # It builds on this package's registry.

    modules = [import_module(f"{__name__}.{chapter}").__name__ for chapter in _CHAPTERS]
    cases = [case for module in modules for case in REGISTERED[module]]
    return [*cases, *parity_cases(cases), *walk_cases(), *config_cases(), *golden_cases()]
