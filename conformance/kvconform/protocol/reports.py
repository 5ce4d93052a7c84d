"""What a manager reports about itself: statistics and events."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from kvconform.protocol.bounds import Signed, Truthy
from kvconform.protocol.messages import Media, Scope


@dataclass(frozen=True)
class Stats:
    """Blocks are counted in each attention group, and summed."""

    reused_blocks: int = 0
    full_reused_blocks: int = 0
    partial_reused_blocks: int = 0
    missed_blocks: int = 0
    gen_alloc_blocks: int = 0
    copied_blocks: int = 0
    alloc_blocks: int = 0
    snapshot_hits: int = 0
    snapshot_misses: int = 0
    queried_tokens: int = 0
    """The tokens of each request that has been looked up. Read only if `Traits.counters` has it."""
    hit_tokens: int = 0
    """Those of them that the manager's own cache had. Likewise."""
    new_hit_tokens: int = 0
    """The same without the requests that it has preempted, which hit their own blocks. Likewise."""


@dataclass(frozen=True)
class Stored:
    """A run of blocks has become reusable in a group. The last may be partial."""

    group: int
    parent: Hashable | None
    """The id of the block before the run, or `None` at the start of a prompt."""
    blocks: Sequence[Hashable]
    """An id for each block of `tokens`."""
    tokens: Sequence[Signed]
    scope: Scope = field(default_factory=Scope)
    media: Sequence[Media] = ()
    """With positions counted from the start of the prompt."""
    has_page: Sequence[Truthy] | None = None
    """False for each block that is listed only to join up the run. `None` if there is none."""


@dataclass(frozen=True)
class Removed:
    group: int
    blocks: Sequence[Hashable]
    everything: bool = False
    """Whether all blocks of all groups have gone, as after a reset."""
