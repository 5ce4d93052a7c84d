"""The cases, in a module for each chapter of the spec."""

from importlib import import_module

from kvconform.cases.registry import REGISTERED
from kvconform.sim.case import Case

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


def written_cases() -> list[Case]:
    modules = [import_module(f"{__name__}.{chapter}").__name__ for chapter in _CHAPTERS]
    return [case for module in modules for case in REGISTERED[module]]
