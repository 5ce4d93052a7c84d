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
    """One reservation is about to preempt or swap out these requests."""

    victims: Sequence[Seq]


class LookedUp(NamedTuple):
    """The manager has told a local hit, at which the request is about to start."""

    seq: Seq
    hit: int
    rivals: Sequence[Seq] = ()
    """The requests that may have been given pages just before, in the same reservation."""


class Scheduled(NamedTuple):
    """A reservation has been made. Each of its grants has yet to be taken."""

    granted: Grants
    loads: Sequence[range]
    """The asynchronous loads that the reservation has started."""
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
    """The requests that asked for tokens and got none, though no transfer holds them up."""


class Addressed(NamedTuple):
    """Slots that the connector's copy of a table must agree with, before a step runs.

    They are those that the step writes, and those that it reads in blocks that have changed.
    """

    group: int
    access: Access


class Wrote(NamedTuple):
    group: int
    accesses: Sequence[Access]
    writer: str
    """Who wrote, for messages. It is empty if each request wrote its own KV."""
    is_garbage: bool
    planes: Sequence[tuple[int, int]]
    """The layers and planes that were written."""


class Read(NamedTuple):
    group: int
    accesses: Sequence[Access]
    slots: Slots
    values: Fingerprints
    found: Mapping[tuple[int, int], Fingerprints]
    """By layer and plane, what the slots held. It should equal `values`."""
    is_save: bool


class Beginning(NamedTuple):
    """A step from position 0 is about to start from whatever its recurrent state's page holds."""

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
    """By pool, how many pages that pass has read."""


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
    """True after a failed or cancelled load, or new weights. The manager may then look the request
    up at once."""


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
    """The backend's own connector has no transfer under way, and has had time to finish writing."""


class Cancelled(NamedTuple):
    """The manager has given up a transfer that had been under way for this many seconds."""

    request: str
    age: int


class Damaged(NamedTuple):
    """Entries of the backend's own store have been cut short or removed."""


class Emptied(NamedTuple):
    """The cache has been reset, or the weights have changed."""

    lora_id: int | None = None
    """Set if only this LoRA adapter's weights have changed. The KV of other scopes may stay."""


_OfSteps = Scheduled | Skipping | Granted | Reserved | Computed | Reverted | Accepted | LoadEnded
_OfRequests = Denied | LookedUp | SkippingAhead | Forked | Suspended | Requeueing | Released
Change = _OfSteps | _OfRequests | ConversationClosed | Emptied | Transferring
"""The events after which the contents of the cache may have changed."""
