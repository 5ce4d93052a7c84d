"""The calls that the suite makes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kvconform.protocol.connector import Connector
from kvconform.protocol.declaration import Capability, Declaration, Layout
from kvconform.protocol.messages import (
    Admission,
    CachedPage,
    Copy,
    Layer,
    Media,
    Reason,
    Request,
    Reservation,
    Scope,
    Usage,
)
from kvconform.protocol.reports import Removed, Stats, Stored
from kvconform.protocol.stores import Transferring


class DeviceError(Exception):
    """Raised by `create` if `Setup.device` cannot be used. The run ends with no verdict."""


class UnsupportedSetupError(Exception):
    """Raised by `create` for a mix that the backend does not take, though it has declared each
    part: recurrent layers without attention, for example. The case is then unsupported."""


@dataclass(frozen=True)
class Setup:
    """Everything that a new manager is made from."""

    llm_args: Mapping[str, Any]
    """Plain data in TensorRT-LLM's shape. `max_seq_len`, `kv_cache_config.tokens_per_block` and
    `kv_cache_config.max_tokens` are always there."""
    layers: Sequence[Layer]
    options: Mapping[str, str] = field(default_factory=dict)
    """The `--impl-option` values."""
    device: str | None = None
    """The `--device` value, or `None` for the backend's own choice."""
    connector: Connector | None = None
    model: str = "model"
    """Names the weights. Managers of different models share nothing."""
    store: Path | None = None
    """A folder for the backend's own connector. Other managers may have used it before."""
    max_drafts: int = 0
    """The most draft tokens that a request will have at once."""
    books_only: bool = False
    """True in `simulate` and `bench` where no KV is written or read, so that a manager may do
    without its tensors."""
    padded_states: bool = False
    """Whether a state takes the memory of a block of keys and values, and not that of one slot."""
    other_layout: bool = False
    """Whether its tensors have their axes in another order than usual, such as heads before slots.
    Spread each slot's bytes over several heads, so that the order matters."""
    ranks: int = 1
    """How many tensor-parallel ranks it has. Each keeps its own share of every slot's bytes."""
    store_blocks: int | None = None
    """A limit on the blocks in its store, where one can be set. Only the newest are then owed."""
    replicas: int = 1
    """How many ranks the suite's connector reports for. A transfer may end in another step on each,
    or fail on one. Pass their reports to the code with which the backend's ranks agree."""
    lora_prefix: str = ""
    """How the names of its LoRA adapters begin. Managers on one store may differ in it."""
    transfer_timeout: int | None = None
    """In seconds, how long the connector's offer holds, and how long a transfer may take."""
    rank_bytes: Sequence[int] = ()
    """If given, the bytes that each rank has for its pools. They count in place of `blocks`."""

    def lora_name(self, lora_id: int) -> str:
        """What identifies the adapter that has this id here, in every process.

        It is usually the bare number, which some cases also send as a salt.
        """
        return f"{self.lora_prefix}{lora_id}"

    @property
    def tokens_per_block(self) -> int:
        return int(self.llm_args["kv_cache_config"]["tokens_per_block"])

    @property
    def blocks(self) -> int:
        """How many pages every group needs room for: `max_tokens`, in blocks."""
        return -(-int(self.llm_args["kv_cache_config"]["max_tokens"]) // self.tokens_per_block)

    @property
    def max_requests(self) -> int:
        """How many requests may be live at once: `max_batch_size`, or else one for each block."""
        return int(self.llm_args.get("max_batch_size", self.blocks))

    @property
    def block_bytes(self) -> int:
        """What one block of all layers takes at eight bytes a slot, which is the unit of the
        suite's `host_cache_size` and `disk_cache_size`."""
        return sum(self.layer_bytes(layer, self.tokens_per_block) for layer in self.layers)

    def layer_bytes(self, layer: Layer, tokens: int) -> int:
        """What one layer takes for a block of this many tokens."""
        state = 2 * tokens if self.padded_states else 1
        slots = state if layer.kind == "recurrent" else tokens // layer.ratio
        return 8 * layer.heads * layer.planes * slots


class Manager(Protocol):
    """One cache manager. A step is `reserve`, then the suite's forward pass, then `computed`."""

    def layout(self) -> Layout:
        """The block size, pools, groups and traits in effect."""

    def admit(self, request: Request) -> int | Admission:
        """Take a request, and say how many of its tokens it reuses."""

    def append(self, sampled: Mapping[str, int]) -> None:
        """Add a generated token to each of these requests. It has no KV until it is granted."""

    def reserve(self, wanted: Mapping[str, int]) -> Reservation:
        """Find slots for up to this many more tokens of each request.

        A manager may grant less than is wanted, or nothing. One that picks its own batches may
        also grant other tokens that it has been given. Whatever it grants is run.
        """

    def slots(
        self, request: str, group: int, start: int, stop: int
    ) -> Sequence[int] | NDArray[np.integer[Any]]:
        """The slot of each position in `[start, stop)`. Asked afresh in every step."""

    def computed(self, granted: Mapping[str, range]) -> None:
        """The step that was granted has run."""

    def release(self, request: str, reason: Reason) -> None:
        """End a request, between two steps. Its id may be admitted again."""

    def usage(self) -> Sequence[Usage]:
        """The page counts of each pool."""

    def close(self) -> None:
        """Give up whatever the manager holds. Requests may still be live."""


class Implementation(Protocol):
    """What `--impl` names: an object, or a module, with these two callables."""

    def declare(self, options: Mapping[str, str]) -> Declaration:
        """What the backend supports under these `--impl-option` values."""

    def create(self, setup: Setup) -> Manager:
        """A new, empty manager."""


class Probing(Protocol):
    """`Capability.PROBE`."""

    def probe(self, scope: Scope, tokens: list[int], media: Sequence[Media]) -> int:
        """How many of these tokens are reusable now, the last one included. Changes nothing."""


class OwningTensors(Protocol):
    """`Capability.TENSORS`. A slot holds eight bytes per plane: plane 0 is keys, 1 is values."""

    def write(
        self, layer: int, plane: int, slots: NDArray[np.int64], bits: NDArray[np.uint64], /
    ) -> None:
        """Store these bits in the backend's tensors, as a kernel would."""

    def read(self, layer: int, plane: int, slots: NDArray[np.int64]) -> NDArray[np.uint64]:
        """The bits that a kernel would find."""


class Listing(Protocol):
    """`Capability.CACHED_PAGES`."""

    def cached_pages(self) -> Sequence[CachedPage]:
        """Every page that a lookup can find, held or idle, in every tier. Changes nothing.

        No step is pending. For a page to which a copy has yet to run, see `CachedPage.before`.
        """


class ReadingTiers(Protocol):
    """For an owner of tensors that lists pages outside their group's own pool."""

    def read_tier(self, pool: int, layer: int, slots: NDArray[np.int64]) -> NDArray[np.uint64]:
        """The bits of the layer's first plane in these slots of that pool."""


class ClosingConversations(Protocol):
    """`Capability.CLOSE_CONVERSATION`."""

    def close_conversation(self, conversation: str) -> None:
        """Release all its records, in every scope. It may be unknown, or be used again."""


class Counting(Protocol):
    """`Capability.STATS`."""

    def take_stats(self) -> Stats:
        """The counts since the last call."""

    def request_stats(self, request: str) -> Stats:
        """A live request's totals. Only its reused, missed and allocated blocks are read."""


class Announcing(Protocol):
    """`Capability.EVENTS`."""

    def take_events(self) -> Sequence[Stored | Removed]:
        """The events since the last call, in order."""


class Reverting(Protocol):
    """`Capability.REVERT`."""

    def revert(self, granted: Mapping[str, range]) -> None:
        """In place of `computed`: the last reservation's copies have run, and its step will not."""


class Suspending(Protocol):
    """`Capability.SUSPEND`."""

    def suspend(self, request: str) -> None:
        """Its pages may leave the device. It keeps its place, and its next grant resumes it."""


class Resetting(Protocol):
    """`Capability.RESET`."""

    def reset(self) -> None:
        """Forget every cached prefix, in all tiers. No request is live."""


class Speculating(Protocol):
    """`Capability.DRAFTS`. The order is `append`, `propose`, one step, `accept`."""

    def propose(self, request: str, drafts: list[int]) -> None:
        """Add draft tokens after the request's own."""

    def accept(self, request: str, count: int) -> None:
        """Keep this many of the drafts, and rewind the rest."""


class SpeculatingOnTrees(Protocol):
    """`Capability.TREE_DRAFTS`. A tree's drafts are proposed as a list, each after its parent."""

    def accept_path(self, request: str, path: list[int]) -> Sequence[Copy]:
        """In place of `accept`: keep the drafts with these indices, at consecutive positions.

        Returns the copies, which the suite makes at once. An owner of tensors makes its own.
        """


class Forking(Protocol):
    """`Capability.FORK`."""

    def fork(self, request: str, child: str) -> bool:
        """Add a request with the same tokens, which all have their KV.

        False, which changes nothing, if too few pages are free.
        """


class Updating(Protocol):
    """`Capability.WEIGHT_UPDATES`."""

    def update_weights(self, model: str, lora_id: int | None) -> bool:
        """The weights change: those of this LoRA id, or else the model's. `model` is a new name for
        them all. Every live request is queued again, and its next grant begins at a new hit.

        False, which changes nothing, if the manager has to be without requests for that.
        """


class Clocked(Protocol):
    """`Capability.CLOCK` and `Capability.RETENTION_RANGES`."""

    def set_time(self, seconds: int) -> None:
        """This much time has passed since the manager was made. No step is pending."""


INTERFACES: Mapping[Capability, type] = {
    Capability.PROBE: Probing,
    Capability.CACHED_PAGES: Listing,
    Capability.TENSORS: OwningTensors,
    Capability.CLOSE_CONVERSATION: ClosingConversations,
    Capability.STATS: Counting,
    Capability.EVENTS: Announcing,
    Capability.REVERT: Reverting,
    Capability.SUSPEND: Suspending,
    Capability.RESET: Resetting,
    Capability.DRAFTS: Speculating,
    Capability.TREE_DRAFTS: SpeculatingOnTrees,
    Capability.FORK: Forking,
    Capability.WEIGHT_UPDATES: Updating,
    Capability.CLOCK: Clocked,
    Capability.RETENTION_RANGES: Clocked,
}
"""The methods that each capability adds to a manager."""
ALL_INTERFACES = (Manager, *INTERFACES.values(), ReadingTiers, Transferring)
"""Every method that the suite may call on a manager."""
