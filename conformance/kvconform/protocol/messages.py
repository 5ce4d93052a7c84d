"""The plain values that pass between the suite and a manager."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Literal

from kvconform.protocol.bounds import Signed

Reason = Literal["finished", "aborted", "preempted"]


@dataclass(frozen=True)
class Layer:
    """One layer of the model."""

    kind: Literal["full", "window", "recurrent", "compressed"] = "full"
    window: int = 0
    """How many of the latest positions a token of a window layer reads, its own included."""
    sinks: int = 0
    """How many of the first positions it reads as well."""
    ratio: int = 1
    """A compressed layer has one entry for this many tokens, in the slot of the last of them."""
    keys_only: bool = False
    """Whether it has no plane of values. A recurrent layer has one plane, its state."""
    scales: bool = False
    """Whether it is quantised. Planes 2 and 3 then hold the scales of its keys and its values."""
    tokens_per_block: int = 0
    """The size of its own blocks, which divides `Setup.tokens_per_block`. 0 if it is that size."""
    is_cached: bool = True
    """False for a window whose KV is never reused. A request reads none of it before its hit."""
    is_draft: bool = False
    """Whether it is a draft model's. Its KV at a position depends on the next token too."""
    heads: int = 1
    """A slot takes eight bytes for each head, in each plane. The suite uses only the first head."""

    @property
    def planes(self) -> int:
        if self.scales:
            return 4
        return 1 if self.keys_only or self.kind == "recurrent" else 2


@dataclass(frozen=True)
class Scope:
    """Requests may share KV only if their scopes are equal. `None` differs from 0."""

    lora_id: int | None = None
    salt: str | None = None


@dataclass(frozen=True)
class Media:
    """An image or other content that stands behind the placeholder tokens at `[start, stop)`."""

    start: int
    stop: int
    digest: bytes


@dataclass(frozen=True)
class RetentionRange:
    """The priority of the blocks whose first token lies in `[start, stop)`."""

    start: int
    stop: int | None
    """`None` for the reply, whose range starts at the prompt's end. Any other ends by then."""
    priority: int
    seconds: int | None = None
    """How long after the request lets a page go its priority returns to 35. `None` is never."""


@dataclass(frozen=True)
class Request:
    id: str
    tokens: list[int]
    """The prompt: at least one id, each in `[0, 2**31)`. The list is the manager's to keep."""
    scope: Scope = field(default_factory=Scope)
    media: Sequence[Media] = ()
    conversation: str | None = None
    prefill_only: bool = False
    """A promise that no token will be appended."""
    priority: int = 35
    """From 0 to 100. Pages of a lower priority are evicted first."""
    max_tokens: int | None = None
    """At most this many tokens will be appended, drafts included. Each may be computed."""
    retention: Sequence[RetentionRange] = ()
    """Other priorities for some of its tokens. The ranges are in order, and do not overlap."""


class Admission(Enum):
    """The answers of `admit` that are not a count of reused tokens."""

    REFUSED = "refused"
    """The request was not taken, and the manager has forgotten it."""
    QUEUED = "queued"
    """The request was taken. The start of its first grant will tell how much it reuses."""


@dataclass(frozen=True)
class Copy:
    """Copy the `count` slots from `source` on to those from `target` on."""

    source: int | None
    """`None` fills them with zeros."""
    target: int
    count: int
    pool: int = 0
    target_pool: int | None = None
    """`None` if it is the source's."""
    after: str | None = None
    """A request of the same step, if the copy runs after its forward pass and not before the step.
    The step then has one pass for each request, in the order of `granted`."""


@dataclass(frozen=True)
class CachedPage:
    """The `count` slots from `slot` on, which hold what a lookup can find of one page."""

    group: int
    slot: int
    count: int
    """That is fewer than the page has if it is cached for a partial block. A state has one."""
    pool: int = 0

    def before(self, copies: Sequence[Copy]) -> "CachedPage":
        """Where its contents lie while these copies have yet to run."""
        page = self
        for copy in reversed(copies):
            target_pool = copy.pool if copy.target_pool is None else copy.target_pool
            offset = page.slot - copy.target
            if copy.source is not None and target_pool == page.pool and 0 <= offset < copy.count:
                page = replace(page, slot=copy.source + offset, pool=copy.pool)
        return page


@dataclass(frozen=True)
class Notice:
    """A warning that the backend gave its operator."""

    topic: Literal["overlap", "policy"]
    message: str


@dataclass(frozen=True)
class Reservation:
    """One step, as the manager decided it."""

    granted: Mapping[str, range]
    """The positions that each request computes. A request that gets nothing is left out."""
    preempted: Collection[str] = ()
    """Requests whose pages the manager took back. They are queued again, with all their tokens."""
    copies: Sequence[Copy] = ()
    """Every copy decided since the last reservation. They run in order, before the step."""
    notices: Sequence[Notice] = ()
    """Every warning on these topics since the last reservation."""
    suspended: Collection[str] = ()
    """Requests whose pages the manager has swapped out. Their next grant goes on from there."""
    skipped: Collection[str] = ()
    """Requests whose grant begins later than their last one ended, as they reuse the tokens in
    between. None of their steps may be pending."""


@dataclass(frozen=True)
class Usage:
    """The pages of one pool. The three add up to `Pool.pages`."""

    in_use: Signed
    """Held by a request."""
    cached: Signed
    """Idle, and kept for reuse."""
    free: Signed
