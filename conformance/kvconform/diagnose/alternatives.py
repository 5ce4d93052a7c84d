"""The other things that an adapter could declare, and which failures each might avoid."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvconform.driver.config import Subject
from kvconform.protocol import TRTLLM_QUIRKS, Capability

_WHOLE_BLOCKS = 2**20
"""As a `hit_granularity`, this acts as the block size does."""
_HITS = "REUSE", "PART", "SCOPE-2", "MEDIA-2", "HYB-1", "HYB-2", "SNAP", "PROBE", "EVICT", "TIER"
_PAGES = "PAGE-2", "PAGE-4", "HYB-3", "DRAFT-1"

TRAITS: dict[str, tuple[list[Any], tuple[str, ...]]] = {
    "publishes": (["computed", "prefilled", "finished"], _HITS),
    "reuses_generated": ([False, True], (*_HITS, "DRAFT-2")),
    "recomputes_in_place": ([False, True], ("PART-2", "PROBE-1", "STAT-1")),
    "keeps_preempted": ([True, False], _HITS),
    "hits_inside_media": ([True, False], ("MEDIA-2",)),
    "publishes_past_forks": ([True, False], ("HYB-2",)),
    "hit_granularity": ([1, _WHOLE_BLOCKS], _HITS),
    "retention": (["every_block", "prompt_end", "unspecified"], _HITS),
    "eviction": (["lru", "leaf_lru", "by_use", "unspecified"], _HITS),
    "sheds_windows": ([True, False], _PAGES),
    "spare_pages": ([0, 1, 2, 4, 16], _PAGES),
    "makes_room": ([True, False], ("PAGE-7",)),
    "announces_copies": ([False, True], ("EVENT-1",)),
    "recovers_async_loads": ([True, False], ("CONN-9",)),
    "recovers_sync_loads": ([True, False], ("CONN-9",)),
}
"""For each trait: its values, tightest first, and the prefixes of the clauses that it bears on.

No trait bears on the clauses about contents.
"""
_QUIRK_CLAUSES = *_HITS, *_PAGES, "STAT", "CONV"


@dataclass(frozen=True)
class Change:
    """A trait and its value, or a capability and whether it is declared."""

    name: str | Capability
    value: Any

    def __call__(self, subject: Subject) -> Subject:
        if not isinstance(self.name, Capability):
            return replace(subject, traits={**subject.traits, self.name: self.value})
        others = set(subject.declaration.capabilities) - {self.name}
        capabilities = others | {self.name} if self.value else others
        return replace(subject, declaration=replace(subject.declaration, capabilities=capabilities))

    def __str__(self) -> str:
        if isinstance(self.name, Capability):
            return f"{'the' if self.value else 'no'} capability {self.name.value}"
        value = "setup.tokens_per_block" if self.value == _WHOLE_BLOCKS else repr(self.value)
        return f"{self.name}={value}".replace("'", '"')


def alternatives(clause: str, traits: Mapping[str, Any]) -> Iterator[Change]:
    """Yield the changes worth trying on a manager that has these traits and broke this clause."""
    if clause in ("REUSE-2", "REUSE-7"):  # No trait excuses these.
        return
    if clause.startswith(_QUIRK_CLAUSES):
        listed = traits["quirks"]
        others = (quirk for quirk in TRTLLM_QUIRKS if quirk not in listed)
        yield from (Change("quirks", (*listed, quirk)) for quirk in others)
    if clause == "REUSE-1":
        yield Change("publishes", "reserved")
    if clause == "PART-1":
        yield Change(Capability.PARTIAL_REUSE, False)
    for name, (values, clauses) in TRAITS.items():
        if clause.startswith(clauses):
            yield from (Change(name, value) for value in values if value != traits[name])
    if clause == "REUSE-4":
        yield Change(Capability.REUSE, True)
    if clause == "PART-2":
        yield Change(Capability.PARTIAL_REUSE, True)
