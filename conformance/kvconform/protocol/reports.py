"""What a manager reports about itself: statistics and events."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from kvconform.protocol.bounds import Signed, Truthy
from kvconform.protocol.messages import Media, Scope


@dataclass(frozen=True)
class Stats:
    """A manager's counters, as STAT-1 and STAT-3 define them.

    Blocks are counted in each attention group, and summed. The suite reads the three counters of
    tokens only if `Traits.counters` names them.
    """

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
    """The tokens of the requests that have been looked up."""
    hit_tokens: int = 0
    """The queried tokens that the manager's own cache had."""
    new_hit_tokens: int = 0
    """`hit_tokens`, less the hits of requests that the manager had preempted, since those hit their
    own blocks."""


@dataclass(frozen=True)
class Stored:
    """An event: consecutive blocks have become reusable in a group. The last may be partial."""

    group: int
    parent: Hashable | None
    """The id of the block before these, or `None` at the start of a prompt."""
    blocks: Sequence[Hashable]
    """An id for each block of `tokens`."""
    tokens: Sequence[Signed]
    scope: Scope = field(default_factory=Scope)
    media: Sequence[Media] = ()
    """The media of these blocks, with positions counted from the start of the prompt."""
    has_page: Sequence[Truthy] | None = None
    """For each block, False if it has no page and is listed only to link its neighbours. `None`
    means that every block has a page."""


@dataclass(frozen=True)
class Removed:
    """An event: these blocks are no longer reusable in a group."""

    group: int
    blocks: Sequence[Hashable]
    everything: bool = False
    """True if all blocks of all groups have gone, as after a reset."""
