"""What happens to a request from admission to release. The manager has checked the arguments."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence

from kvref.cache import PrefixCache
from kvref.config import KvCacheConfig
from kvref.connectors.link import ConnectorLink
from kvref.conversations import Conversations
from kvref.group import Group
from kvref.notices import Notice
from kvref.pages import Pages
from kvref.policy import CommitPolicy
from kvref.request import Request, RequestId
from kvref.stats import StatsBook


class Lifecycle:
    def __init__(
        self,
        groups: Sequence[Group],
        config: KvCacheConfig,
        link: ConnectorLink | None,
        notify: Callable[[Notice], None],
    ) -> None:
        self._groups = groups
        self.link = link
        self.cache = PrefixCache(groups, config)
        has_state = any(group.kind.folds for group in groups)
        self.policy = CommitPolicy(config, has_state=has_state, notify=notify)
        # More conversations than pages cannot all have one, so the rest are not worth tracking.
        capacity = max(1024, *(group.pool.total for group in groups))
        self.conversations = Conversations(
            config.block_reuse_config.max_num_turns, capacity, notify
        )
        self.stats = StatsBook(groups)
        self.live: dict[RequestId, Request] = {}
        self.leaving: dict[RequestId, Request] = {}
        """Released requests whose pages a transfer still uses."""

    def begin(self, request: Request, conversation: str | None) -> None:
        self._look_up(request)
        if self.link:
            try:
                self.link.offer(request)
            except BaseException:
                request.table.truncate(0)
                raise
        self.live[request.id] = request
        if conversation and self.policy.min_snapshot and self.policy.name == "per_conversation":
            self.conversations.begin_turn(conversation, request)

    def grant(self, request: Request, count: int) -> range | None:
        """Reserve the request's next tokens, or none if there is no room or it has to wait."""
        if request.external and not self._may_run_after_load(request):
            return None
        start, points = request.reserved, request.commit_points
        stop = min(start + count, len(request.tokens))
        if (ahead := bisect_right(points, start)) < len(points):
            stop = min(stop, points[ahead])
        # A snapshot must be copied before the next step may overwrite it.
        awaits_snapshot = request.history + request.external < start and start in points
        if start == stop or awaits_snapshot:
            return None
        return self._reserve(
            request, range(start, stop), [g.written(start, stop) for g in self._groups]
        )

    def advance(self, request: Request, history: int) -> None:
        """The request has this much KV now: commit what is due, and let go of what is stale."""
        request.history, request.external = history, 0
        settled = request.settled
        if self.policy.min_snapshot:
            for group in self._groups:
                request.table.drop(group, group.stale(group.kind.earliest_resume(settled)))
        self._commit(request, closing=False)
        for group in self._groups:
            request.table.drop(group, group.stale(settled))
        if request.conversation and settled >= request.prompt_length:
            self.conversations.end_turn(request, self.cache.record(request))
        self.stats.publish(request)

    def shrink(self, request: Request, length: int) -> None:
        """Give back the slots from `length` on."""
        request.reserved = length
        request.table.truncate(length)
        self.stats.revert(request)

    def end(self, request: Request) -> None:
        self._commit(request, closing=True)
        self.conversations.end_turn(request, None)
        if self.link:
            self.link.finish(request)
        self.leaving[request.id] = self.live.pop(request.id)
        self._free_leavers()

    def begin_step(self, granted: Mapping[Request, range]) -> set[RequestId]:
        """Returns the requests whose load has failed already."""
        if not self.link:
            return set()
        self.link.begin_step(granted)
        return self._restart_failed_loads(self.link)

    def end_step(self, ran: Mapping[Request, range]) -> set[RequestId]:
        """Returns the requests whose load has failed, and for which the step counts for nothing."""
        failed: set[RequestId] = set()
        if self.link:
            failed = self._restart_failed_loads(self.link)
            self.link.end_step({request.id for request in ran} - failed)
            loaded = self.link.poll()
            failed |= self._restart_failed_loads(self.link)
            for request in loaded:
                if request.id not in failed and request.id in self.live:
                    request.history, request.external = request.reserved, 0
            self._free_leavers()
        for request, span in ran.items():
            if request.id not in failed:
                self.advance(request, span.stop)
        return failed

    def _look_up(self, request: Request) -> None:
        branch = self.cache.look_up(request)
        request.commit_points = self.policy.commit_points(request.prompt_length, branch)
        self.stats.looked_up(request)

    def _may_run_after_load(self, request: Request) -> bool:
        """Find pages for the tokens that the connector loads, if the request has none yet."""
        end = request.history + request.external
        if request.reserved < end:
            needed = [group.needed(end) for group in self._groups]
            if not self._reserve(request, range(request.history, end), needed):
                return False
            if self.link:
                self.link.pages_are_ready(request)
        # Only one step may build on a load that could still fail.
        return request.reserved == end and not (self.link and request.id in self.link.loading)

    def _reserve(self, request: Request, span: range, blocks: Sequence[Pages]) -> range | None:
        if (growth := self.cache.allocate(request, span.stop, blocks)) is None:
            return None
        self.stats.allocated(request, span, *growth)
        request.reserved = span.stop
        return span

    def _commit(self, request: Request, *, closing: bool) -> None:
        if (end := self.policy.commit_end(request, closing=closing)) > request.committed:
            is_end = request.prefill_only and end == request.prompt_length
            self.cache.commit(request, end, copy_tail=self.policy.min_snapshot and not is_end)

    def _restart_failed_loads(self, link: ConnectorLink) -> set[RequestId]:
        """Loaded pages are private until their step has run, so no other request has read them."""
        failed = link.failed_loads()
        for request in (self.live[i] for i in failed if i in self.live):
            link.forget(request)
            request.table.truncate(0)
            request.external = 0
            self._look_up(request)
        return failed

    def _free_leavers(self) -> None:
        for request_id in list(self.leaving):
            if not (
                self.link and (request_id in self.link.saving or request_id in self.link.loading)
            ):
                self.leaving.pop(request_id).table.truncate(0)
                self.cache.merge_duplicates()
