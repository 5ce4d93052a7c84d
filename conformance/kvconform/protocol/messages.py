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
    """How many of the first positions a token of a window layer reads as well."""
    ratio: int = 1
    """A compressed layer has one entry for this many tokens, in the slot of the last of them."""
    keys_only: bool = False
    """True if the layer has keys and no values. It then has only plane 0, as a recurrent layer
    does."""
    scales: bool = False
    """True if the layer is quantised. Planes 2 and 3 then hold the scales of its keys and
    values."""
    tokens_per_block: int = 0
    """The layer's own block size, which divides `Setup.tokens_per_block`, or 0 if it has none."""
    is_cached: bool = True
    """False for a window layer whose KV is never reused. A request reads such a layer only from the
    end of its hit on."""
    is_draft: bool = False
    """True for a layer of a draft model. Its KV at a position depends on the next token too."""
    heads: int = 1
    """A slot takes eight bytes for each head, in each plane. The suite uses only the first head."""

    @property
    def planes(self) -> int:
        """How many buffers the layer has: keys, values, and the scales of each."""
        if self.scales:
            return 4
        return 1 if self.keys_only or self.kind == "recurrent" else 2


@dataclass(frozen=True)
class Scope:
    """A request's LoRA id and salt. Requests may share KV only if their scopes are equal."""

    lora_id: int | None = None
    """`None` means no LoRA adapter, and differs from 0."""
    salt: str | None = None
    """`None`, or a string that is not empty."""


@dataclass(frozen=True)
class Media:
    """An image or other content that stands behind the placeholder tokens at `[start, stop)`."""

    start: int
    stop: int
    digest: bytes
    """A hash of the content."""


@dataclass(frozen=True)
class RetentionRange:
    """A priority for the blocks of a request whose first token lies in `[start, stop)`."""

    start: int
    stop: int | None
    """`None` for the range of the generated tokens, which starts at the prompt's end. Every other
    range lies within the prompt."""
    priority: int
    seconds: int | None = None
    """How long the priority lasts after the request lets a page go. The page's priority then
    returns to the default of 35. With `None`, the priority lasts for good."""


@dataclass(frozen=True)
class Request:
    """What `admit` is given."""

    id: str
    tokens: list[int]
    """The prompt: at least one token id, each in `[0, 2**31)`. The manager may keep the list."""
    scope: Scope = field(default_factory=Scope)
    media: Sequence[Media] = ()
    conversation: str | None = None
    """The id of the conversation in which this request is a turn."""
    prefill_only: bool = False
    """True if no token will be appended to the request."""
    priority: int = 35
    """From 0 to 100. Pages of a lower priority are evicted first."""
    max_tokens: int | None = None
    """The most tokens that will be appended, drafts included, or `None` if that is not known. Each
    of them may be computed."""
    retention: Sequence[RetentionRange] = ()
    """Priorities for ranges of the request's tokens, in place of `priority`. The ranges are in
    order, and do not overlap."""


DEFAULT_PRIORITY = Request.priority


class Admission(Enum):
    """The answers of `admit` that are not a count of reused tokens."""

    REFUSED = "refused"
    """The request was not taken, and the manager has forgotten it."""
    QUEUED = "queued"
    """The request was taken, and not yet looked up. The start of its first grant tells its hit."""


@dataclass(frozen=True)
class Copy:
    """A copy of the `count` slots from `source` on to the slots from `target` on."""

    source: int | None
    """With `None`, the target is filled with zeros."""
    target: int
    count: int
    pool: int = 0
    """The pool of the source."""
    target_pool: int | None = None
    """The pool of the target, or `None` if that is `pool` too."""
    after: str | None = None
    """The id of a request in this step, if the copy must run after that request's forward pass and
    not before the step. The suite then runs one pass for each request, in the order of
    `granted`."""


def target_pool_of(copy: Copy) -> int:
    return copy.pool if copy.target_pool is None else copy.target_pool


@dataclass(frozen=True)
class CachedPage:
    """One cached page, as `cached_pages` lists it."""

    group: int
    slot: int
    """The page's first slot."""
    count: int
    """How many slots are cached. For a partial block that is its number of tokens, in a compressed
    layer the number of whole entries, and for a recurrent state 1."""
    pool: int = 0

    def before(self, copies: Sequence[Copy]) -> "CachedPage":
        """Return where the page's contents lie while these copies have yet to run."""
        page = self
        for copy in reversed(copies):
            offset = page.slot - copy.target
            fills_page = target_pool_of(copy) == page.pool and 0 <= offset < copy.count
            if copy.source is not None and fills_page:
                page = replace(page, slot=copy.source + offset, pool=copy.pool)
        return page


@dataclass(frozen=True)
class Notice:
    """A warning that the backend gave its operator."""

    topic: Literal["overlap", "policy"]
    """`"overlap"` if two turns of a conversation overlap (CONV-4), or `"policy"` if the manager
    runs another policy than the configured one (SNAP-4)."""
    message: str


@dataclass(frozen=True)
class Reservation:
    """What `reserve` returns: the manager's plan for one step."""

    granted: Mapping[str, range]
    """The positions that each request computes. A request that gets nothing is left out."""
    preempted: Collection[str] = ()
    """Requests whose pages the manager has taken back. They are queued again with all their tokens,
    and their next grant begins at a new hit."""
    copies: Sequence[Copy] = ()
    """Every copy that the manager has decided on since the last reservation. The copies run in
    order, before the step."""
    notices: Sequence[Notice] = ()
    """The warnings that the backend has given since the last reservation."""
    suspended: Collection[str] = ()
    """Requests that the manager has swapped out. Their next grant goes on where they stood."""
    skipped: Collection[str] = ()
    """Requests whose grant begins later than their last one ended, because they reuse the tokens in
    between. No step of such a request may be pending."""


@dataclass(frozen=True)
class Usage:
    """The page counts of one pool. The three add up to `Pool.pages`."""

    in_use: Signed
    """Pages that a request holds."""
    cached: Signed
    """Pages that no request holds, and that are kept for reuse."""
    free: Signed
    """Pages that hold nothing."""
