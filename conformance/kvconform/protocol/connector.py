"""The suite's KV connector, as a manager sees it. The hooks have TensorRT-LLM's names."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kvconform.protocol.messages import Request

Tables = Sequence[Sequence[int]]
"""For each group, the page of each block of a request; -1 where it has none."""


@dataclass(frozen=True)
class TableUpdate:
    """A change to a request's block table in one group: from `first_block` on, it is `pages`."""

    request: str
    group: int
    first_block: int
    pages: Sequence[int]


@dataclass(frozen=True)
class Finished:
    """The ids of the requests whose transfers have ended since `get_finished` was last called."""

    saved: Collection[str] = ()
    loaded: Collection[str] = ()
    failed: Mapping[str, Collection[int]] = field(default_factory=dict)
    """Each request whose load has failed, with the pages of its first group that hold garbage."""


class Connector(Protocol):
    """The suite's connector. The adapter calls these methods when its backend calls a connector.

    `tables` has, for each group, the page of each block of the request, or -1 where it has none.
    """

    def register_kv_caches(self, tokens_per_block: int) -> None:
        """Call it at start-up, with the block size that the backend tells its connectors."""

    def get_num_new_matched_tokens(self, request: Request, num_computed: int) -> tuple[int, bool]:
        """Call it after the local lookup, with a `Request` built from what the backend passes.

        It returns how many tokens after the local hit the connector offers to load, and whether
        that load is asynchronous.
        """

    def update_state_after_alloc(self, request: str, tables: Tables) -> None:
        """Call it once the request has pages for the load. These tables replace earlier ones."""

    def build_connector_meta(self, updates: Sequence[TableUpdate]) -> None:
        """Call it in every `reserve`, with the table changes that the backend tells connectors."""

    def request_finished(self, request: str, tables: Tables) -> bool:
        """Call it when a request ends. If it returns True, keep the pages until the save ends."""

    def get_finished(self, rank: int = 0) -> Finished:
        """Call it in every `computed`, even of an empty step, for each of `Setup.replicas` in
        order."""

    def cancel(self, request: str) -> None:
        """With `clock`: call it when the manager gives up a request's overdue offer or transfer.

        The connector then reads and writes nothing more for the request, and does not report the
        transfer's end. A live request begins again, as after a failed load.
        """
