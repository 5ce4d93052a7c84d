"""The manager's side of a connector: what it has been told, and which transfers are under way."""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from kvref.config import LlmArgs
from kvref.connectors.deadlines import Deadlines
from kvref.connectors.hooks import (
    KvCacheConnectorScheduler,
    KvCacheConnectorWorker,
    KvCacheLayout,
    RequestData,
    RequestInfo,
    SchedulerOutput,
    Tables,
)
from kvref.errors import ConnectorError, InvalidRequestError, InvalidSetupError
from kvref.ranks import Ranks
from kvref.request import Request, RequestId

Halves = tuple[KvCacheConnectorScheduler, KvCacheConnectorWorker]


class Ends(NamedTuple):
    """The requests whose transfers have just ended on one rank."""

    saved: list[RequestId]
    loaded: list[RequestId]
    failed: list[RequestId]


class Offer(NamedTuple):
    """What the connector of one rank can add to a request's hit."""

    request_id: RequestId
    tokens: int
    is_asynchronous: bool


class PendingStep(NamedTuple):
    """A step that is reserved and has not run, with what the connector has planned for it."""

    granted: Mapping[Request, range]
    metadata: Any


def load_connector(llm_args: LlmArgs, given: Halves | None) -> Halves | None:
    """Return the given scheduler and worker, or else build those that the settings name, if any."""
    if given is not None:
        is_pair = isinstance(given, tuple | list) and len(given) == 2
        if not is_pair or any(isinstance(half, type) for half in given):
            raise InvalidSetupError(f"connector must be a scheduler and a worker, not {given!r}")
        return given
    config = llm_args.kv_connector_config
    if config is None:
        return None
    try:
        module = import_module(str(config.connector_module))
        scheduler_class = getattr(module, str(config.connector_scheduler_class))
        worker_class = getattr(module, str(config.connector_worker_class))
    except (ImportError, AttributeError) as error:
        raise InvalidSetupError(f"kv_connector_config names no connector: {error}") from error
    return scheduler_class(llm_args), worker_class(llm_args)


class ConnectorLink:
    """Calls a connector's hooks in order, and makes the ranks agree on what the hooks answer."""

    def __init__(
        self, halves: Halves, layout: KvCacheLayout, ranks: Ranks, timeout: float | None
    ) -> None:
        self._scheduler, self.worker = halves
        self._ranks = ranks
        self._layout = layout
        self._groups = layout.groups
        self._tokens_per_block = layout.groups[0].tokens_per_block
        self._told: dict[Request, Tables] = {}
        """Each request's block tables, as the scheduler was last told them."""
        self._allocated: set[Request] = set()
        """The requests for which `update_state_after_alloc` has been called."""
        self._offered: set[Request] = set()
        """The requests that have been offered tokens, until they end or begin again."""
        self._asynchronous: set[Request] = set()
        """The requests whose load was offered as asynchronous, whether or not it has begun."""
        self.steps: deque[PendingStep] = deque()
        """The steps that are reserved and have not run, oldest first."""
        self._new_saves: list[RequestId] = []
        """The asynchronous saves that have not yet been passed to `get_finished`."""
        self._new_loads: list[RequestId] = []
        """The asynchronous loads that have not yet been passed to `get_finished`."""
        self.loading: dict[RequestId, Request] = {}
        """The requests whose asynchronous load is under way on some rank."""
        self.saving: dict[RequestId, Request] = {}
        """The released requests whose asynchronous save is under way on some rank."""
        self._ranks_saved: Counter[RequestId] = Counter()
        """For each save, how many ranks have reported its end."""
        self._ranks_loaded: Counter[RequestId] = Counter()
        """For each load, how many ranks have reported its end, be it a success or a failure."""
        self._spoiled: set[RequestId] = set()
        """The requests whose load has failed or is outdated, though it may still be writing."""
        self._deadlines = Deadlines(timeout)
        self._register(layout)

    @property
    def transferring(self) -> set[RequestId]:
        """The requests whose pages an asynchronous load or save may still be using."""
        return {*self.loading, *self.saving}

    @property
    def stream(self) -> object:
        """The model's CUDA stream, or `None` on the CPU and in a manager without tensors."""
        storage = self._layout.storage
        return storage.streams.current() if storage else None

    def rename_model(self, model: str | None) -> None:
        """Tell the connector the name of new weights. Every load under way is now outdated."""
        old = self._layout.model
        if model in (None, old):
            raise InvalidSetupError(
                f"new weights need a new name, not {model!r}: "
                f"under {old!r} the connector would find the KV of the old ones"
            )
        self._register(replace(self._layout, model=model))
        self._spoiled.update(self.loading)

    def offer(self, request: Request) -> None:
        """Ask how many tokens the connectors of all ranks can add to the request's hit.

        If they differ, all are asked again about a shorter prompt. The least offer alone would not
        do: a rank that has a window or a state for a long prefix need not have it for a short one.
        """
        most = len(request.tokens) - request.history - 1
        offers = self._ask(request, most)
        while len({offer.tokens for offer in offers}) > 1:
            most = min(offer.tokens for offer in offers)
            offers = self._ask(request, most)
        if len(set(offers)) > 1:
            raise ConnectorError(f"only some ranks would load {request.id!r} asynchronously")
        request.external = offers[0].tokens
        if request.external:
            self._offered.add(request)
            self._deadlines.start(request)
        if offers[0].is_asynchronous:
            self._asynchronous.add(request)

    def rivals(self, request: Request) -> list[Request]:
        """Return the requests with which this one's asynchronous load would compete for pages.

        They have begun such a load themselves, and have yet to reserve all of their prompt.
        A request whose load is synchronous has no rivals.
        """
        if request not in self._asynchronous:
            return []
        loaders = self._asynchronous & self._allocated
        return [other for other in loaders if other.reserved < other.prompt_length]

    def pages_are_ready(self, request: Request) -> None:
        """Begin the request's load, now that it has pages. A synchronous one waits for its step."""
        if request in self._asynchronous:
            self._announce(request)
            self._deadlines.start(request)
            self.loading[request.id] = request
            self._new_loads.append(request.id)

    def begin_step(self, granted: Mapping[Request, range]) -> None:
        """Have the scheduler plan a step that was just reserved, and the worker start its loads."""
        output = SchedulerOutput()
        for request, span in granted.items():
            self._announce(request)
            if request in self._told:
                output.cached_requests.append(self._changes(request, span))
            else:
                output.new_requests.append(self._changes(request, span))
        metadata = self._scheduler.build_connector_meta(output)
        self.steps.append(PendingStep(granted, metadata))
        self.worker.bind_connector_meta(metadata)
        self.worker.start_load_kv(self.stream)

    def end_step(self, ran: Collection[RequestId]) -> None:
        """Have the worker finish the saves of the oldest step, which these requests have run."""
        self.worker.computed_requests = ran
        if len(self.steps) > 1:
            # A later step was reserved while this one ran, and the worker has that one's metadata.
            self.worker.bind_connector_meta(self.steps[0].metadata)
        self.worker.wait_for_save(self.stream)
        self.steps.popleft()
        self._bind_newest_step()

    def cancel_step(self) -> None:
        """Forget the newest step, which has been reverted."""
        self.steps.pop()
        self._bind_newest_step()

    def _bind_newest_step(self) -> None:
        """Give the worker the metadata of the newest reserved step, if there is one."""
        if self.steps:
            self.worker.bind_connector_meta(self.steps[-1].metadata)

    def finish(self, request: Request) -> None:
        """Tell the scheduler of a release. It may keep the request's pages, to save them."""
        info = self._info(request)
        tables = self._tables(request, request.history)
        saves_asynchronously = self._scheduler.request_finished(info, tables)
        if saves_asynchronously:
            self._deadlines.start(request)
            self.saving[request.id] = request
            self._new_saves.append(request.id)
        self.forget(request)

    def forget(self, request: Request) -> None:
        """Treat the request as new to the connector, should it be scheduled again."""
        self._told.pop(request, None)
        self._allocated.discard(request)
        self._asynchronous.discard(request)
        self._offered.discard(request)

    def poll(self) -> list[Request]:
        """Ask which asynchronous transfers have ended, and return the requests whose load has.

        Each transfer that has ended on all ranks leaves `loading` or `saving`.
        """
        saved, loaded = self.worker.get_finished(self._new_saves, self._new_loads)
        self._new_saves = []
        self._new_loads = []
        return self._agree(saved, loaded)

    def cancel_overdue(self, now: float) -> None:
        """Give up each offer and each transfer whose time is over. A load then counts as failed."""
        for request in self._deadlines.advance(now, self._is_waiting):
            self.worker.cancel(request.id)
            was_saving = self.saving.pop(request.id, None) is not None
            if not was_saving or request.id in self.loading:
                self._spoiled.add(request.id)
            self.loading.pop(request.id, None)
            self._new_saves = [other for other in self._new_saves if other != request.id]
            self._new_loads = [other for other in self._new_loads if other != request.id]

    def _is_waiting(self, request: Request) -> bool:
        """Whether the request has an offer that it has yet to take up, or a transfer under way."""
        transfers = self.loading.get(request.id), self.saving.get(request.id)
        return request in transfers or (request in self._offered and request.external > 0)

    def failed_loads(self) -> set[RequestId]:
        """Return the requests whose load is of no use and has stopped writing on every rank.

        Each is returned only once, so the caller must restart it.
        """
        self._agree((), ())
        failed = self._spoiled - self.loading.keys()
        self._spoiled -= failed
        return failed

    def _register(self, layout: KvCacheLayout) -> None:
        for half in self._scheduler, self.worker:
            half.register_kv_cache_layout(layout)
        self._layout = layout

    def _ask(self, request: Request, most: int) -> list[Offer]:
        """Return each rank's offer to load up to `most` tokens after the request's hit."""
        # A connector leaves the last token that it is shown to be computed, so it sees one more.
        info = self._info(request, length=request.history + most + 1)
        answer = self._scheduler.get_num_new_matched_tokens(info, request.history)
        offers = self._ranks.gather(Offer(request.id, *answer))
        for offer in offers:
            # Ranks report a failed load by its request's id. If that id did not equal itself after
            # passing through allgather, the failure would go unnoticed.
            if offer.request_id != request.id:
                raise InvalidRequestError(
                    f"request {request.id!r} came back from allgather as {offer.request_id!r}. "
                    "All ranks must admit it under one id, which a copy of it equals."
                )
            least = int(offer.is_asynchronous)  # An asynchronous load needs a token to load.
            if not least <= offer.tokens <= most:
                raise ConnectorError(
                    f"the connector answered {offer[1:]} for request {request.id!r}, "
                    f"which has {most} tokens that could be loaded"
                )
        return offers

    def _agree(self, saved: Iterable[RequestId], loaded: Iterable[RequestId]) -> list[Request]:
        """Share this rank's ended transfers with the others, and return the loads that are over.

        A transfer is over once it has ended on every rank. A load has failed if it has on any.
        """
        own_report = Ends(list(saved), list(loaded), list(self.worker.get_failed_loads()))
        reports = self._ranks.gather(own_report)
        for ends in reports:
            self._ranks_saved.update(ends.saved)
            self._ranks_loaded.update({*ends.loaded, *ends.failed})
            self._spoiled.update(ends.failed)
        _take_ended(self.saving, self._ranks_saved, len(reports))
        return _take_ended(self.loading, self._ranks_loaded, len(reports))

    def _announce(self, request: Request) -> None:
        """Call `update_state_after_alloc` for the request, unless that has been done."""
        if request not in self._allocated:
            self._allocated.add(request)
            tables = self._tables(request, request.reserved)
            self._scheduler.update_state_after_alloc(self._info(request), tables)

    def _changes(self, request: Request, span: range) -> RequestData:
        """Return what to tell the scheduler of a request that computes `span`, and note it as told.

        Each block table is given only from the first entry that differs from what it was last told.
        """
        tables = self._tables(request, span.stop)
        old_tables = self._told.get(request, [[] for _ in tables])
        self._told[request] = tables
        first_new_block = []
        new_block_ids = []
        for old_table, table in zip(old_tables, tables, strict=True):
            unchanged = _common_length(old_table, table)
            first_new_block.append(unchanged)
            new_block_ids.append(table[unchanged:])
        return RequestData(
            request_id=request.id,
            first_new_block=first_new_block,
            new_block_ids=new_block_ids,
            computed_position=span.start - request.external,
            scheduled=span,
            block_hashes=self._hashes(request, span.stop),
        )

    def _tables(self, request: Request, length: int) -> Tables:
        """Return each group's physical blocks for the request's first `length` tokens.

        A hole is -1, and so is a page in a lower tier, which a connector cannot reach.
        """
        tables = []
        for group, pages in zip(self._groups, request.table.up_to(length), strict=True):
            physical = group.pool.physical[pages]
            tables.append(np.where(physical < group.pool.size, physical, -1).tolist())
        return tables

    def _hashes(self, request: Request, length: int) -> list[int]:
        """Return the hashes of the whole blocks in the first `length` tokens, without drafts."""
        size = self._tokens_per_block
        length = min(length, request.keyed)
        return request.block_hashes(length - length % size, size)

    def _info(self, request: Request, length: int | None = None) -> RequestInfo:
        """Describe the request's first `length` tokens, or by default all but its drafts."""
        if not length:
            length = len(request.tokens) - request.drafts
        tokens = request.tokens[:length].tolist()
        hashes = self._hashes(request, len(tokens) - request.lookahead)
        return RequestInfo(request.id, tokens, request.scope, request.media, hashes)


def _take_ended(
    under_way: dict[RequestId, Request], ends: Counter[RequestId], ranks: int
) -> list[Request]:
    """Remove from `under_way` and return the requests whose transfer has ended on all ranks.

    `ends` counts the ranks that have reported each end. A count for a transfer that is not under
    way is dropped, so that it cannot be taken for a later transfer under the same id.
    """
    ended = []
    for request_id, count in list(ends.items()):
        if request_id not in under_way:
            del ends[request_id]
        elif count >= ranks:
            del ends[request_id]
            ended.append(under_way.pop(request_id))
    return ended


def _common_length(old: list[int], new: list[int]) -> int:
    """Return how many leading entries the two tables have in common."""
    for index, (was, now) in enumerate(zip(old, new, strict=False)):
        if was != now:
            return index
    return min(len(old), len(new))
