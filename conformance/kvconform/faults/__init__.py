"""Broken managers that prove the cases can fail. Run one with `--impl=kvconform.faults:ID`.

Those with a `source` are our reductions of public bug reports, not the original code.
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
    "releases",
    "max_tokens",
    "scales",
    "groups",
    "draft_models",
    "budgets",
    "deadlines",
    "retention",
    "config",
    "unpaged",
)

for _theme in _THEMES:
    import_module(f"{__name__}.{_theme}")


def __getattr__(name: str) -> Fault | Variant:
    if found := FAULTS.get(name) or VARIANTS.get(name):
        return found
    raise AttributeError(f"there is no fault {name!r}")
