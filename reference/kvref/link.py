"""The manager's side of a connector."""

from collections.abc import Mapping, Sequence

from kvref.connector import (
    KvCacheConnectorScheduler,
    RequestData,
    RequestInfo,
    SchedulerOutput,
    Tables,
)
from kvref.group import Group
from kvref.request import Request


class ConnectorLink:
    def __init__(self, scheduler: KvCacheConnectorScheduler, groups: Sequence[Group]) -> None:
        self._scheduler = scheduler
        self._groups = groups
        self._reported: dict[Request, Tables] = {}

    def look_up(self, request: Request) -> None:
        offered, _ = self._scheduler.get_num_new_matched_tokens(_info(request), request.history)
        request.external = min(offered, len(request.tokens) - 1 - request.history)

    def begin_step(self, granted: Mapping[Request, range]) -> None:
        output = SchedulerOutput()
        for request, span in granted.items():
            tables, before = self._tables(request, span.stop), self._reported.get(request)
            if before is None:
                self._scheduler.update_state_after_alloc(_info(request), tables)
            first = [len(row) for row in before] if before else [0] * len(tables)
            new = [row[start:] for row, start in zip(tables, first, strict=True)]
            data = RequestData(request.id, first, new, request.history, len(span))
            (output.cached_requests if before else output.new_requests).append(data)
            self._reported[request] = tables
        self._scheduler.build_connector_meta(output)

    def finish(self, request: Request) -> None:
        self._reported.pop(request, None)
        self._scheduler.request_finished(_info(request), self._tables(request, request.history))

    def _tables(self, request: Request, length: int) -> Tables:
        return [request.table.frames(group, length).tolist() for group in self._groups]


def _info(request: Request) -> RequestInfo:
    return RequestInfo(request.id, request.tokens.tolist(), request.scope, request.media)
