"""Broken managers that prove the cases can fail. Run one with `--impl=kvconform.faults:ID`.

A fault with a `source` is our reduction of a public bug report, not the original code.
`variants.py` lists the valid managers, which the cases must pass. They are run in the same way.

Most faults subclass `hooks.Hooked` or a class in `bases.py`, and override a decision of kvref's.
"""

from importlib import import_module

from kvconform.faults.registry import FAULTS, Fault, Variant
from kvconform.faults.variants import VARIANTS

__all__ = ["FAULTS", "VARIANTS", "Fault", "Variant"]

_THEMES = (
    "tables",
    "admission",
    "leaks",
    "keys",
    "misses",
    "sharing",
    "partial",
    "probes",
    "eviction",
    "commits",
    "windows",
    "sliding",
    "states",
    "snapshots",
    "alignment",
    "conversations",
    "reports",
    "events",
    "connector",
    "loads",
    "transfers",
    "store",
    "entries",
    "restarts",
    "tiers",
    "offloads",
    "drafts",
    "scheduling",
    "orders",
    "pressure",
    "scale",
    "serving",
    "replies",
    "ranks",
    "disaggregation",
    "engine_releases",
    "max_tokens",
    "quantised",
    "groups",
    "draft_models",
    "budgets",
    "deadlines",
    "retention",
    "config",
    "unpaged",
)
"""The modules that register faults when they are imported."""

for _theme in _THEMES:
    import_module(f"{__name__}.{_theme}")


def __getattr__(name: str) -> Fault | Variant:
    if found := FAULTS.get(name) or VARIANTS.get(name):
        return found
    raise AttributeError(f"there is no fault {name!r}")
