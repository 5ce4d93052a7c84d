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
    """Raise it from `create` if `Setup.device` cannot be used. The run ends with no verdict."""


class UnsupportedSetupError(Exception):
    """Raise it from `create` if the backend supports each feature of a setup, but not their mix.

    An example is a model with recurrent layers and no attention. The case is then unsupported, and
    the report gives the exception's message as the reason.
    """


@dataclass(frozen=True)
class Setup:
    """What `create` is given: the model and the settings of a new manager."""

    llm_args: Mapping[str, Any]
    """All settings, as plain data in the shape of TensorRT-LLM's `llm_args`. `max_seq_len`,
    `kv_cache_config.tokens_per_block` and `kv_cache_config.max_tokens` are always there. Ignore the
    settings of capabilities that you have not declared."""
    layers: Sequence[Layer]
    """The model's layers."""
    options: Mapping[str, str] = field(default_factory=dict)
    """The `--impl-option` values."""
    device: str | None = None
    """The `--device` value, or `None` for the backend's own choice."""
    connector: Connector | None = None
    """The suite's connector, in the cases that use one."""
    model: str = "model"
    """A name for the model's weights. Managers of different models must share no KV."""
    store: Path | None = None
    """A folder for the backend's own connector. Other managers may have used it before."""
    max_drafts: int = 0
    """The most draft tokens that a request will have at once."""
    books_only: bool = False
    """True in `simulate` and `bench` when no KV is written or read. The manager may then leave out
    its tensors."""
    padded_states: bool = False
    """True if a recurrent state counts as the memory of a whole block of keys and values, and not
    as that of one slot. It is a hint from `simulate` and `bench`."""
    other_layout: bool = False
    """True if the backend's tensors should have their axes in another order than usual, such as
    heads before slots. Spread each slot's bytes over several heads, so that the order matters."""
    ranks: int = 1
    """The number of tensor-parallel ranks. Each keeps its own share of every slot's bytes."""
    store_blocks: int | None = None
    """The most blocks that the store should hold, if it takes a limit. The suite then requires hits
    only on what was saved last (STORE-7)."""
    replicas: int = 1
    """How many ranks the suite's connector reports for. A transfer may end in a different step on
    each rank, or fail on only one. Pass all the reports to the code with which the backend's ranks
    agree, such as an all-gather or vLLM's `KVOutputAggregator`."""
    lora_prefix: str = ""
    """The start of each LoRA adapter's name. Managers that share a store may differ in it."""
    transfer_timeout: int | None = None
    """How many seconds a connector's offer of tokens holds, and how many a transfer may take."""
    rank_bytes: Sequence[int] = ()
    """The bytes that each rank has for its pools. If given, they take the place of `blocks`."""

    def lora_name(self, lora_id: int) -> str:
        """The name of the LoRA adapter that has this id. A name means the same in every process.

        The name is usually the bare number, which some cases also send as a salt.
        """
        return f"{self.lora_prefix}{lora_id}"

    @property
    def tokens_per_block(self) -> int:
        """The block size."""
        return int(self.llm_args["kv_cache_config"]["tokens_per_block"])

    @property
    def blocks(self) -> int:
        """How many pages every group needs room for: `kv_cache_config.max_tokens`, in blocks."""
        return -(-int(self.llm_args["kv_cache_config"]["max_tokens"]) // self.tokens_per_block)

    @property
    def max_requests(self) -> int:
        """A hint of how many requests may be live at once: `max_batch_size`, or else one for each
        block. `simulate` and `bench` keep within it."""
        return int(self.llm_args.get("max_batch_size", self.blocks))

    @property
    def block_bytes(self) -> int:
        """The bytes that one block of all layers takes, at eight bytes a slot. The suite gives
        `host_cache_size` and `disk_cache_size` in multiples of it."""
        return sum(self.layer_bytes(layer, self.tokens_per_block) for layer in self.layers)

    def layer_bytes(self, layer: Layer, tokens: int) -> int:
        """The bytes that one layer takes for a block of this many tokens."""
        state = 2 * tokens if self.padded_states else 1
        slots = state if layer.kind == "recurrent" else tokens // layer.ratio
        return 8 * layer.heads * layer.planes * slots


class Manager(Protocol):
    """One cache manager. A step is `reserve`, then the suite's forward pass, then `computed`."""

    def layout(self) -> Layout:
        """Return the block size, pools, groups and traits in effect."""

    def admit(self, request: Request) -> int | Admission:
        """Take a request, and return how many of its leading tokens it reuses."""

    def append(self, sampled: Mapping[str, int]) -> None:
        """Add a generated token to each of these requests. The token has no KV yet."""

    def reserve(self, wanted: Mapping[str, int]) -> Reservation:
        """Find slots for up to `wanted[id]` more tokens of each request.

        A manager may grant less than is wanted, or nothing. One that picks its own batches may also
        grant other tokens that it has been given. The suite computes whatever is granted.
        """

    def slots(
        self, request: str, group: int, start: int, stop: int
    ) -> Sequence[int] | NDArray[np.integer[Any]]:
        """Return the slot of each position in `[start, stop)`. The suite asks in every step."""

    def computed(self, granted: Mapping[str, range]) -> None:
        """Record that the step has run, so that the granted positions have KV."""

    def release(self, request: str, reason: Reason) -> None:
        """End a request, between two steps. Its id may be admitted again."""

    def usage(self) -> Sequence[Usage]:
        """Return the page counts of each pool."""

    def close(self) -> None:
        """Free whatever the manager holds. Requests may still be live."""


class Implementation(Protocol):
    """What `--impl` names: an object, or a module, with these two callables."""

    def declare(self, options: Mapping[str, str]) -> Declaration:
        """Return what the backend supports under these `--impl-option` values."""

    def create(self, setup: Setup) -> Manager:
        """Return a new, empty manager."""


class Probing(Protocol):
    """A manager with the capability `probe`."""

    def probe(self, scope: Scope, tokens: list[int], media: Sequence[Media]) -> int:
        """Return how many leading tokens are reusable, the last one included. Change nothing."""


class OwningTensors(Protocol):
    """A manager with the capability `tensors`.

    A plane is one buffer of a layer: 0 for keys, and 1 for values. A slot holds the eight bytes of
    a `uint64` in each plane, for example as four `float16` values.
    """

    def write(
        self, layer: int, plane: int, slots: NDArray[np.int64], bits: NDArray[np.uint64], /
    ) -> None:
        """Store these bits in the backend's tensors, as a kernel would."""

    def read(self, layer: int, plane: int, slots: NDArray[np.int64]) -> NDArray[np.uint64]:
        """Return the bits that a kernel would find in these slots.

        The suite reads the slots of requests, and those that `cached_pages` lists.
        """


class Listing(Protocol):
    """A manager with the capability `cached_pages`."""

    def cached_pages(self) -> Sequence[CachedPage]:
        """Return every page that a lookup can find, in any tier, held or idle. Change nothing.

        The suite does not ask while a step is pending. For a page that a copy has yet to fill, see
        `CachedPage.before`.
        """


class ReadingTiers(Protocol):
    """Needed only with `tensors`, if `cached_pages` lists pages outside their group's own pool."""

    def read_tier(self, pool: int, layer: int, slots: NDArray[np.int64]) -> NDArray[np.uint64]:
        """Return the bits of the layer's plane 0 in these slots of that pool, as `read` would."""


class ClosingConversations(Protocol):
    """A manager with the capability `close_conversation`."""

    def close_conversation(self, conversation: str) -> None:
        """Release what is kept for the turns of this conversation, under every LoRA id and salt.

        The id may be unknown to the manager, and may be used again afterwards.
        """


class Counting(Protocol):
    """A manager with the capability `stats`."""

    def take_stats(self) -> Stats:
        """Return the counts since the last call."""

    def request_stats(self, request: str) -> Stats:
        """Return a live request's totals. Only reused, missed and allocated blocks are read."""


class Announcing(Protocol):
    """A manager with the capability `events`."""

    def take_events(self) -> Sequence[Stored | Removed]:
        """Return the events since the last call, in order."""


class Reverting(Protocol):
    """A manager with the capability `revert`."""

    def revert(self, granted: Mapping[str, range]) -> None:
        """Take back the last reservation. The suite calls this in place of `computed`.

        The reservation's copies have run, but its step will not.
        """


class Suspending(Protocol):
    """A manager with the capability `suspend`."""

    def suspend(self, request: str) -> None:
        """Let the request's pages leave the device. Its next grant resumes where it stood."""


class Resetting(Protocol):
    """A manager with the capability `reset`."""

    def reset(self) -> None:
        """Forget every cached prefix, in all tiers. No request is live."""


class Speculating(Protocol):
    """A manager with the capability `drafts`.

    The suite calls `append`, then `propose`, then runs one step, and then calls `accept`.
    """

    def propose(self, request: str, drafts: list[int]) -> None:
        """Add draft tokens after the request's own. There are at most `Setup.max_drafts`."""

    def accept(self, request: str, count: int) -> None:
        """Keep the first `count` drafts, and rewind the rest."""


class SpeculatingOnTrees(Protocol):
    """A manager with the capability `tree_drafts`.

    `propose` gives the drafts of a tree as a list, in which each comes after its parent.
    """

    def accept_path(self, request: str, path: list[int]) -> Sequence[Copy]:
        """Keep the drafts with these indices, and move them to consecutive positions.

        The suite calls this in place of `accept`. Return the copies that move the KV, and the suite
        makes them at once. A manager with `tensors` makes its own.
        """


class Forking(Protocol):
    """A manager with the capability `fork`."""

    def fork(self, request: str, child: str) -> bool:
        """Add the request `child`, with the same tokens as `request`. They all have their KV.

        The suite reads the child's slots from the next step on, after that step's copies. If too
        few pages are free, change nothing and return False.
        """


class Updating(Protocol):
    """A manager with the capability `weight_updates`."""

    def update_weights(self, model: str, lora_id: int | None) -> bool:
        """Record that the weights of this LoRA id have changed, or with `None` the model's.

        `model` is the new name of the weights, for a store. Queue every live request again, so that
        its next grant begins at a new hit. If the manager can take new weights only while it has no
        requests, change nothing and return False: the suite then ends them first.

        No step or draft is pending. No transfer is under way either, unless the manager has the
        trait `updates_under_transfers`.
        """


class Clocked(Protocol):
    """A manager with the capability `clock` or `retention_ranges`."""

    def set_time(self, seconds: int) -> None:
        """Set the clock to this many seconds after the manager was made.

        Time passes in no other way. No step is pending.
        """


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
