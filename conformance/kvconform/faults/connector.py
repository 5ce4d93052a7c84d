"""Managers that go wrong once a connector is attached, or tell it the wrong thing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from kvconform import protocol
from kvconform.faults.bases import RemembersPreemptions, Shortsighted, held
from kvconform.faults.hooks import Hooked
from kvconform.faults.part_hooks import Asking, Linked
from kvconform.faults.registry import fault
from kvconform.faults.tables import TableStopsInDecode
from kvconform.protocol import Reason, Setup
from kvref.connectors import RequestInfo
from kvref.request import Request


class Relay:
    """Stands between a manager and its connector, and passes on what it does not override."""

    def __init__(self, connector: protocol.Connector) -> None:
        self.connector = connector

    def __getattr__(self, hook: str) -> Any:
        return getattr(self.connector, hook)


class Relaying(Hooked):
    """Talks to the connector through its `relay` class, which is where the fault lies."""

    relay: ClassVar[type[Relay]]

    def __init__(self, setup: Setup) -> None:
        if setup.connector and self.is_relayed(setup):
            setup = replace(setup, connector=self.relay(setup.connector))
        super().__init__(setup)

    def is_relayed(self, setup: Setup) -> bool:
        return True


@fault(
    "connector-stops-growth",
    "PAGE-1",
    "table_grows_in_decode_as_without_a_connector[block=1,matched=0,policy=per_request]",
)
class ConnectorStopsGrowth(TableStopsInDecode):
    """With a connector attached, the table never grows past the prompt's blocks."""

    def is_stuck(self, request: Request) -> bool:
        return self.setup.connector is not None


@fault(
    "connector-turns-reuse-off",
    "REUSE-3",
    "external_tokens_follow_the_local_hit[block=4,edge=0,chunk=whole,partial=on]",
)
class ConnectorTurnsReuseOff(Shortsighted):
    """With a connector attached, no lookup finds anything."""

    def horizon(self, lookup: protocol.Request) -> int:
        return 0 if self.setup.connector else len(lookup.tokens)


@fault(
    "offer-is-ignored",
    "CONN-2",
    "external_tokens_follow_the_local_hit[block=4,edge=0,chunk=whole,partial=on]",
)
class OfferIsIgnored(Relaying):
    """The connector is asked, and its tokens are computed all the same."""

    class relay(Relay):
        def get_num_new_matched_tokens(
            self, request: protocol.Request, num_computed: int
        ) -> tuple[int, bool]:
            self.connector.get_num_new_matched_tokens(request, num_computed)
            return 0, False


@fault("offer-is-lost-while-waiting", "CONN-2", "load_waits_for_room[shape=llama,offered=2]")
class OfferIsLostWhileWaiting(Relaying):
    """A request that found no room at first computes the connector's tokens itself."""

    class relay(Relay):
        last_asked = ""

        def get_num_new_matched_tokens(
            self, request: protocol.Request, num_computed: int
        ) -> tuple[int, bool]:
            answer = self.connector.get_num_new_matched_tokens(request, num_computed)
            has_waited = self.last_asked == request.id
            self.last_asked = request.id
            return (0, False) if has_waited else answer


@fault(
    "G1",
    "CONN-4",
    "table_grows_in_decode_as_without_a_connector[block=1,matched=0,policy=per_request]",
    "TensorRT-LLM#13320, TensorRT-LLM#13323",
)
class ConnectorHasAnotherBlockSize(Relaying):
    """The connector is told a default block size, and the manager uses another."""

    class relay(Relay):
        def register_kv_caches(self, tokens_per_block: int) -> None:
            self.connector.register_kv_caches(32)


class Appending(Relay):
    """Appends each update to the table that the connector has, whatever its first block."""

    def __init__(self, connector: protocol.Connector) -> None:
        super().__init__(connector)
        self.ends: dict[tuple[str, int], int] = {}
        """By request and group, how many blocks the connector has been sent."""

    def build_connector_meta(self, updates: Sequence[protocol.TableUpdate]) -> None:
        self.connector.build_connector_meta([self._appended(update) for update in updates])

    def _appended(self, update: protocol.TableUpdate) -> protocol.TableUpdate:
        key = update.request, update.group
        first = self.ends.get(key, update.first_block)
        self.ends[key] = first + len(update.pages)
        return replace(update, first_block=first)


@fault("X5", "CONN-3", "picture_survives_preemption[block=4,shape=llama,offered=0]", "vllm#46595")
class ResumedTableIsAppended(Relaying):
    """The table of a request that comes back is appended to its old one."""

    class relay(Appending):
        def update_state_after_alloc(self, request: str, tables: protocol.Tables) -> None:
            if (request, 0) not in self.ends:
                self.connector.update_state_after_alloc(request, tables)


@fault(
    "X6",
    "CONN-3",
    "table_grows_in_decode_as_without_a_connector[block=1,matched=0,policy=per_request]",
    "dynamo#6406",
)
class PagesAreAppendedTwice(Relaying):
    """A request's first pages reach the connector through two hooks, and are appended by both."""

    class relay(Appending):
        def update_state_after_alloc(self, request: str, tables: protocol.Tables) -> None:
            self.ends.update({(request, group): len(row) for group, row in enumerate(tables)})
            self.connector.update_state_after_alloc(request, tables)


@fault("L6", "CALL-1", "request_ends_before_it_has_any_page[offered=0,delayed=on]", "vllm#18485")
class QueuedAbortRaises(Hooked):
    """With a connector attached, a release asks for the last page of a request that has none."""

    def release(self, request: str, reason: Reason) -> None:
        if self.setup.connector and not len(held(self.live[request], self.groups[0])):
            raise KeyError(request)
        super().release(request, reason)


@fault("K3", "CONN-5", "connector_is_told_what_separates_caches[field=lora]", "vllm#44250")
class ConnectorKeyOmitsTheAdapter(Relaying):
    """The local key has the LoRA id, and the connector is not given it."""

    class relay(Relay):
        def get_num_new_matched_tokens(
            self, request: protocol.Request, num_computed: int
        ) -> tuple[int, bool]:
            told = replace(request, scope=replace(request.scope, lora_id=None))
            return self.connector.get_num_new_matched_tokens(told, num_computed)


@fault(
    "K4",
    "CONN-5",
    "connector_is_told_what_separates_caches[field=salt]",
    "sglang#37160, LMCache#4825",
)
class ConnectorKeyOmitsTheSalt(Relaying):
    """The salt is dropped on the way to the connector."""

    class relay(Relay):
        def get_num_new_matched_tokens(
            self, request: protocol.Request, num_computed: int
        ) -> tuple[int, bool]:
            told = replace(request, scope=replace(request.scope, salt=None))
            return self.connector.get_num_new_matched_tokens(told, num_computed)


@fault(
    "connector-hears-of-one-group",
    "CONN-3",
    "external_tokens_fill_every_group[shape=gemma,local=0,policy=per_request]",
)
class ConnectorHearsOfOneGroup(Relaying):
    """The connector is told only of the first group's table."""

    class relay(Relay):
        def update_state_after_alloc(self, request: str, tables: protocol.Tables) -> None:
            self.connector.update_state_after_alloc(request, tables[:1])

        def build_connector_meta(self, updates: Sequence[protocol.TableUpdate]) -> None:
            self.connector.build_connector_meta([u for u in updates if u.group == 0])


@fault(
    "connector-shortens-chunks",
    "CONN-1",
    "idle_connector_changes_nothing[busy_block_is_not_copied,block=4]",
)
class ConnectorShortensChunks(Hooked):
    """With a connector attached, no step computes more than one block of a request."""

    def grant(self, request: Request, count: int) -> range | None:
        return super().grant(request, min(count, self.block) if self.setup.connector else count)


@fault(
    "early-abort-is-kept-from-the-connector",
    "CONN-7",
    "load_waits_for_room[shape=llama,offered=2]",
    "sglang#40334",
)
class EarlyAbortIsKeptFromTheConnector(Linked):
    """The connector never hears of the end of a request that is aborted after its lookup and
    before it has been given pages."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._reason: Reason = "finished"

    def release(self, request: str, reason: Reason) -> None:
        self._reason = reason
        super().release(request, reason)

    def report_end(self, request: Request) -> None:
        if self.link and self._reason == "aborted" and not self.has_reported_table(request):
            self.link.forget(request)
        else:
            super().report_end(request)


@fault(
    "resumed-request-tells-a-hit-of-whole-blocks",
    "CONN-2",
    "preempted_request_is_asked_about_with_its_new_hit[partial=on,offered=0]",
    "vllm-rbln#1009",
)
class ResumedRequestTellsAHitOfWholeBlocks(RemembersPreemptions, Asking):
    """After a preemption, the connector is asked before the partial block has been matched."""

    def ask(self, request: RequestInfo, num_computed_tokens: int) -> tuple[int, bool]:
        if request.request_id not in self.preempted:
            return super().ask(request, num_computed_tokens)
        offset = num_computed_tokens % self.block
        count, is_asynchronous = super().ask(request, num_computed_tokens - offset)
        return max(0, count - offset), is_asynchronous
