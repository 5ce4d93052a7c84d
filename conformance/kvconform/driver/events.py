"""What the driver tells its observers. Unless an event says otherwise, the state is up to date."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kvconform.driver.fingerprints import Fingerprints
from kvconform.driver.state import Access, Grants, Listed, Prompt, Seq, Slots
from kvconform.protocol import Reason, Removed, Stats, Stored, Usage


class Admitted(NamedTuple):
    seq: Seq


class Denied(NamedTuple):
    """The manager has refused a newcomer, preempted a request, or granted nothing for too long."""

    what: str
    usages: Sequence[Usage]
    newcomer: Seq | None = None


class Displacing(NamedTuple):
    """One reservation is about to preempt or swap out all of these."""

    victims: Sequence[Seq]


class LookedUp(NamedTuple):
    """The manager has told a local hit, at which the request is about to start."""

    seq: Seq
    hit: int
    rivals: Sequence[Seq] = ()
    """Those that may have been given pages just before, in the same reservation."""


class Scheduled(NamedTuple):
    """A reservation has been made. Each of its grants has yet to be taken."""

    granted: Grants
    loads: Sequence[range]
    """The asynchronous loads that it has started."""
    passes_on: Collection[Seq] = ()
    """The requests whose new KV may be copied for a later one in the same step."""


class Skipping(NamedTuple):
    """With a connector or a store, a request is about to skip to the start of its first grant."""

    seq: Seq
    start: int


class SkippingAhead(NamedTuple):
    """A request that has run is about to skip to `start`, over tokens that another has computed."""

    seq: Seq
    start: int


class Granted(NamedTuple):
    seq: Seq
    span: range


class Reserved(NamedTuple):
    """Every grant of a reservation has been taken."""

    waiting: Sequence[Seq]
    """Those that asked for tokens and got none, though no transfer holds them up."""


class Addressed(NamedTuple):
    """Before a step: slots that it writes, or about which the connector has had news."""

    group: int
    access: Access


class Wrote(NamedTuple):
    group: int
    accesses: Sequence[Access]
    writer: str
    """Empty where each request writes its own."""
    is_garbage: bool
    planes: Sequence[tuple[int, int]]
    """The layers and planes that were written."""


class Read(NamedTuple):
    group: int
    accesses: Sequence[Access]
    slots: Slots
    values: Fingerprints
    found: Mapping[tuple[int, int], Fingerprints]
    """By layer and plane, what the slots held in place of `values`, or those themselves."""
    is_save: bool


class Beginning(NamedTuple):
    """A step from position 0 is about to go on from what its state page holds."""

    group: int
    access: Access
    found: Sequence[Fingerprints]
    """The raw bits of each plane."""


class Stepped(NamedTuple):
    """The oldest reservation is over: its forward pass has run, or it has been reverted."""


class Polled(NamedTuple):
    """The page counts around one call."""

    before: Sequence[Usage]
    after: Sequence[Usage]


class Listing(NamedTuple):
    """The manager has listed its cached pages. No step is pending."""

    listed: Listed
    usages: Sequence[Usage]


class Measured(NamedTuple):
    usages: Sequence[Usage]
    step: Grants | None
    """The step whose forward pass has just run, if one has."""
    pages_read: Mapping[int, int]
    """By pool, how many that pass has read."""


class Computed(NamedTuple):
    seq: Seq
    span: range
    is_first: bool


class Reverted(NamedTuple):
    granted: Grants


class Accepted(NamedTuple):
    seq: Seq


class Forked(NamedTuple):
    parent: Seq
    child: Seq


class Suspended(NamedTuple):
    seq: Seq


class LoadEnded(NamedTuple):
    seq: Seq
    span: range


class Abandoned(NamedTuple):
    """A request ends, or is preempted, with a step pending."""


class Requeueing(NamedTuple):
    """A live request is about to begin again: it is preempted, or its KV has become wrong."""

    seq: Seq
    has_wrong_kv: bool
    """As after a failed load, or new weights. The manager may then look it up at once."""


class Released(NamedTuple):
    seq: Seq
    reason: Reason


class Counted(NamedTuple):
    """With no step pending: the statistics since the last count, and some requests' totals."""

    new: Stats
    totals: Mapping[Seq, Stats]
    after_probe: bool


class Announced(NamedTuple):
    kv_events: Sequence[Stored | Removed]
    after_probe: bool


class Probed(NamedTuple):
    prompt: Prompt
    matched: int
    usage_before: Sequence[Usage]
    usage_after: Sequence[Usage]


class ConversationClosed(NamedTuple):
    conversation: str


class Transferring(NamedTuple):
    """The backend's own connector has a transfer under way."""


class Settled(NamedTuple):
    """It has none, and has had a moment for what it does not tell of."""


class Cancelled(NamedTuple):
    """The manager has given up a transfer that had been under way for this many seconds."""

    request: str
    age: int


class Damaged(NamedTuple):
    """Entries of its store have been cut short or removed."""


class Emptied(NamedTuple):
    """The cache has been reset, or the weights have changed."""

    lora_id: int | None = None
    """If only this adapter's have. The KV of other scopes may then stay."""


_OfSteps = Scheduled | Skipping | Granted | Reserved | Computed | Reverted | Accepted | LoadEnded
_OfRequests = Denied | LookedUp | SkippingAhead | Forked | Suspended | Requeueing | Released
Change = _OfSteps | _OfRequests | ConversationClosed | Emptied | Transferring
"""After one of these the cache may hold something else."""
