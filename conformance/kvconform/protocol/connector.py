"""The suite's KV connector, as a manager sees it. The hooks have TensorRT-LLM's names."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kvconform.protocol.messages import Request

Tables = Sequence[Sequence[int]]
"""For each group, the page of each block of a request; -1 where it has none."""


@dataclass(frozen=True)
class TableUpdate:
    """From `first_block` on, the request's table in this group is now `pages`."""

    request: str
    group: int
    first_block: int
    pages: Sequence[int]


@dataclass(frozen=True)
class Finished:
    """The transfers that have ended since the connector was last asked."""

    saved: Collection[str] = ()
    loaded: Collection[str] = ()
    failed: Mapping[str, Collection[int]] = field(default_factory=dict)
    """Each request whose load has failed, with the pages that hold garbage."""


class Connector(Protocol):
    """An adapter passes on each call that its backend makes to a connector."""

    def register_kv_caches(self, tokens_per_block: int) -> None:
        """At start-up, with the block size that the backend tells its connectors."""

    def get_num_new_matched_tokens(self, request: Request, num_computed: int) -> tuple[int, bool]:
        """How many tokens past the local hit the connector loads, and whether asynchronously."""

    def update_state_after_alloc(self, request: str, tables: Tables) -> None:
        """Once the request has pages for the tokens to load. They replace any earlier table."""

    def build_connector_meta(self, updates: Sequence[TableUpdate]) -> None:
        """In every `reserve`, with what the backend tells its connector about changed tables."""

    def request_finished(self, request: str, tables: Tables) -> bool:
        """When a request ends. True asks the manager to keep its pages for a save."""

    def get_finished(self, rank: int = 0) -> Finished:
        """In every `computed`, even of an empty step: for each of `Setup.replicas`, in order."""

    def cancel(self, request: str) -> None:
        """Under `Setup.transfer_timeout`: the manager gives up the request's offer or transfer.

        Nothing more is read or written for it, and its end is not reported. A live request begins
        again, as after a failed load.
        """
