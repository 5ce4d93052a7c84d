"""What a KV connector implements, with TensorRT-LLM's hook names.

A connector has two halves: a scheduler, which decides what to load and save, and a worker, which
moves the data. Both are built from `llm_args` and given the layout. Then come, in this order:

1. `get_num_new_matched_tokens` at admission, and `update_state_after_alloc` once there are pages.
2. In each `reserve`: `build_connector_meta`, `bind_connector_meta`, `start_load_kv`.
3. Around each layer: `wait_for_layer_load`, `save_kv_layer`.
4. In each `computed`: `wait_for_save`, `get_finished`.
5. `request_finished` at release.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kvref.config import LlmArgs
from kvref.group import Group
from kvref.keys import Media, ReuseScope
from kvref.layers import Layer
from kvref.request import RequestId

if TYPE_CHECKING:
    from kvref.storage import Storage

Tables = list[list[int]]
"""For each group, the device physical block of each block; -1 where the request has no page."""


@dataclass(frozen=True)
class KvCacheLayout:
    """Tells a connector what the cache holds, and where its tensors are."""

    model: str | None
    """Names the weights. A store that outlives the manager must have it in its keys."""
    layers: Sequence[Layer]
    groups: Sequence[Group]
    storage: "Storage | None"
    rank: tuple[int, int] = (0, 1)
    """This tensor-parallel rank's index, and the number of ranks. Each rank has its own heads."""


@dataclass(frozen=True)
class RequestInfo:
    """A request's tokens, and all else that decides whether stored KV is valid for it."""

    request_id: RequestId
    tokens: list[int]
    scope: ReuseScope
    media: Sequence[Media]
    block_hashes: list[int]
    """For each whole block, a SHA-256 of the adapter's name, the salt, and all tokens and media up
    to the block's end.

    Key a store on these, and not on `scope.lora_id`, which may mean another adapter elsewhere.
    """


@dataclass(frozen=True)
class RequestData:
    """A scheduled request, with what has changed since the connector last heard of it."""

    request_id: RequestId
    first_new_block: list[int]
    """For each group, where `new_block_ids` begins. It replaces the table from there on, which
    covers growth, a rewind and a move between tiers alike."""
    new_block_ids: Tables
    computed_position: int
    """How many tokens have their KV. Those from here to `scheduled.start` must be loaded first."""
    scheduled: range
    """The positions that the step computes."""
    block_hashes: list[int]
    """The hashes of the whole blocks up to the step's end, leaving out any draft tokens."""


@dataclass(frozen=True)
class SchedulerOutput:
    """The requests of one step. A request is new in its first step, and again after a restart."""

    new_requests: list[RequestData] = field(default_factory=list)
    cached_requests: list[RequestData] = field(default_factory=list)


class _Half:
    """What the scheduler and the worker have in common."""

    def __init__(self, llm_args: LlmArgs) -> None:
        self.llm_args = llm_args

    def register_kv_cache_layout(self, layout: KvCacheLayout) -> None:
        self.layout = layout


class KvCacheConnectorScheduler(_Half, ABC):
    """The half of a connector that looks up its store, and plans each step's loads and saves."""

    @abstractmethod
    def get_num_new_matched_tokens(
        self, request: RequestInfo, num_computed_tokens: int
    ) -> tuple[int, bool]:
        """Return how many tokens after the local hit can be loaded, and whether asynchronously.

        At least the prompt's last token must be left to compute. If the ranks' answers differ, all
        are asked again about a shorter part of the prompt, and the last answer counts.
        """

    def update_state_after_alloc(self, request: RequestInfo, block_ids: Tables) -> None:
        """The request has pages for the tokens to load. An asynchronous load begins from this."""

    @abstractmethod
    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Any:
        """Return what the worker needs for this step. No request that is still loading is in it."""

    def request_finished(self, request: RequestInfo, cache_block_ids: Tables) -> bool:
        """Return True to keep the request's pages until the worker reports it as saved."""
        return False


class KvCacheConnectorWorker(_Half, ABC):
    """The half of a connector that moves KV between the pages and its store.

    In each hook, `stream` is the model's CUDA stream, or `None` on the CPU.
    """

    computed_requests: Collection[RequestId] = ()
    """During `wait_for_save`, the requests that ran the step. One that was released or whose load
    failed after the step was reserved is not among them, and its pages may be another's by now."""

    def bind_connector_meta(self, metadata: Any) -> None:
        self.metadata = metadata

    @abstractmethod
    def start_load_kv(self, stream: Any) -> None: ...

    def wait_for_layer_load(self, layer_idx: int, stream: Any) -> None: ...

    def save_kv_layer(self, layer_idx: int, stream: Any) -> None: ...

    @abstractmethod
    def wait_for_save(self, stream: Any) -> None:
        """Finish reading the step's pages. After this, even a running request may free some."""

    def get_finished(
        self, finished_gen_req_ids: list[RequestId], started_loading_req_ids: list[RequestId]
    ) -> tuple[Collection[RequestId], Collection[RequestId]]:
        """Return the ids of the requests that are done saving, and of those that are done loading.

        The arguments list the asynchronous saves and loads that have begun since the last call.
        """
        return (), ()

    def cancel(self, request_id: RequestId) -> None:
        """Cancel the request's offer or transfer, which has outlasted `transfer_timeout`.

        Return only once nothing more is read or written for it, and do not report its end.
        A worker that transfers nothing in the background has nothing to do.
        """

    def get_failed_loads(self) -> Collection[RequestId]:
        """Return the ids of the requests whose load has failed, and no longer writes to any page.

        The manager computes their tokens instead. It asks after `start_load_kv`, and again after
        `get_finished`.
        """
        return ()
