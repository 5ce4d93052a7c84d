"""The stories, in a module for each topic."""

from importlib import import_module

from kvconform.cases.registry import STORIES, Story

_MODULES = (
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
    "stores",
    "restarts",
    "tiers",
    "scheduling",
    "interleavings",
    "keys",
    "pressure",
    "scale",
    "forks",
    "speculation",
    "first_states",
    "weights",
    "replicas",
    "disaggregation",
    "forms",
    "max_tokens",
    "capabilities",
    "overload",
    "groups",
    "draft_models",
    "budgets",
    "deadlines",
    "retention",
    "disk_copies",
)
"""The order of these modules is the order of their cases in the catalog."""


def stories() -> list[Story]:
    modules = [import_module(f"{__name__}.{name}").__name__ for name in _MODULES]
    return [story for module in modules for story in STORIES[module]]
