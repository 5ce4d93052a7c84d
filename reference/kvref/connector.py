"""What a KV connector implements, with TensorRT-LLM's hook names."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvref.keys import Media, ReuseScope
from kvref.request import RequestId

Tables = list[list[int]]
"""For each group, the frame of each block; -1 where the request has no page."""


@dataclass(frozen=True)
class RequestInfo:
    request_id: RequestId
    tokens: list[int]
    scope: ReuseScope
    media: Sequence[Media]


@dataclass(frozen=True)
class RequestData:
    """What has changed in a scheduled request since the connector last heard of it."""

    request_id: RequestId
    first_new_block: list[int]
    """For each group, where `new_block_ids` begins. It replaces the table from there on."""
    new_block_ids: Tables
    computed_position: int
    num_scheduled_tokens: int


@dataclass(frozen=True)
class SchedulerOutput:
    new_requests: list[RequestData] = field(default_factory=list)
    cached_requests: list[RequestData] = field(default_factory=list)


class KvCacheConnectorScheduler(ABC):
    @abstractmethod
    def get_num_new_matched_tokens(
        self, request: RequestInfo, num_computed_tokens: int
    ) -> tuple[int, bool]:
        """How many tokens after the local hit can be loaded, and whether asynchronously."""

    @abstractmethod
    def update_state_after_alloc(self, request: RequestInfo, block_ids: Tables) -> None:
        """The request has pages for the tokens to load."""

    @abstractmethod
    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> object:
        """What the worker needs for this step."""

    @abstractmethod
    def request_finished(self, request: RequestInfo, cache_block_ids: Tables) -> bool:
        """The request has ended."""
