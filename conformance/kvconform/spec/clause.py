"""The form of a clause."""

from dataclasses import dataclass
from typing import Literal

MANAGER_PROFILES = (
    "core",
    "reuse",
    "policies",
    "hybrid",
    "conversations",
    "stats",
    "connector",
    "tiers",
    "serving",
    "lora_names",
    "max_tokens",
    "scales",
    "cached_pages",
    "group_block_sizes",
    "clock",
    "byte_budget",
    "draft_cache",
    "makes_room",
    "config",
    "retention",
)
SERVER_PROFILES = ("server", "server_hits", "server_salts", "server_lora", "server_choices")
PROFILES = (*MANAGER_PROFILES, *SERVER_PROFILES)

RETIRED = ("TRAIT-1",)
"""The ids of clauses that are gone. Stored files may still name them."""


@dataclass(frozen=True)
class Clause:
    id: str
    """Permanent: never renumbered, and never given to another rule."""
    level: Literal["MUST", "SHOULD"]
    profile: str
    text: str
    reason: str


@dataclass(frozen=True)
class Chapter:
    title: str
    introduction: str
    clauses: tuple[Clause, ...]
