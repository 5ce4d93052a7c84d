"""What happens to a request from admission to release."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from kvref.cache import PrefixCache
from kvref.config import KvCacheConfig
from kvref.connectors.link import ConnectorLink
from kvref.conversations import Conversations
from kvref.group import Group
from kvref.notices import Notice
from kvref.policy import CommitPolicy
from kvref.request import Request, RequestId
from kvref.stats import StatsBook
from kvref.step import Grant

_FEWEST_CONVERSATIONS = 1024
"""This many conversations can be tracked, however small the pools are."""


class Lifecycle:
    """The manager's decisions. Its caller has checked that each call is a valid one."""

    def __init__(
        self,
        groups: Sequence[Group],
        config: KvCacheConfig,
        link: ConnectorLink | None,
        notify: Callable[[Notice], None],
    ) -> None:
        self._freeing = [group for group in groups if group.frees_blocks]
        """The groups whose old blocks are freed while a request runs: windows and states."""
        self.link = link
        self.cache = PrefixCache(groups, config)
        self.policy = CommitPolicy(config, groups, notify)
        # A conversation retains at least one page, so no more are tracked than there are pages.
        capacity = max(_FEWEST_CONVERSATIONS, *(group.pool.total for group in groups))
        self.conversations = Conversations(config.block_reuse_config, capacity, notify)
        self.stats = StatsBook(groups)
        self.live: dict[RequestId, Request] = {}
        self.leaving: dict[RequestId, Request] = {}
        """Released requests whose pages a transfer still uses."""

    @property
    def transferring(self) -> set[RequestId]:
        return self.link.transferring if self.link else set()

    def begin(self, request: Request, conversation: str | None) -> None:
        """Give a new request its hit, and ask the connector what it can add."""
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

    def fork(self, parent: Request, child_id: RequestId) -> None:
        # Their common prefix is committed now, so that each can commit alone from here on.
        self._commit(parent, closing=True)
        child = replace(
            parent,
            id=child_id,
            tokens=parent.tokens[:],
            conversation=None,
            pending=[],
            totals={},
            _hashes=[],
        )
        self.cache.share(parent, child)
        self.live[child_id] = child

    def append(self, requests: Sequence[Request], tokens: Iterable[int]) -> None:
        """Add a token to each request, or to none if one of them may not have it."""
        for request in requests:
            request.check_can_generate(1)
        for request, token in zip(requests, tokens, strict=True):
            request.tokens.append(token)

    def grant(self, request: Request, count: int) -> range | None:
        """Reserve the request's next tokens, or none if there is no room or it has to wait."""
        if request.external and not self._prepare_load(request):
            return None
        start = request.reserved
        stop = min(start + count, _end_of_next_step(request))
        has_step_pending = request.history + request.external < start
        # A snapshot must be copied before the next step may overwrite it.
        if start == stop or (has_step_pending and start in request.commit_points):
            return None
        return self._allocate(request, range(start, stop))

    def advance(self, request: Request, history: int) -> None:
        """Note that `history` tokens have their KV, commit what is due, and unlock stale pages."""
        request.history = history
        request.external = 0
        settled = request.settled
        if self.policy.min_snapshot:
            # Only a snapshot at this position is to be cached. Pages that lie too far back for a
            # request that resumes here are freed before the commit.
            for group in self._freeing:
                request.table.drop(group, group.stale(group.kind.earliest_resume(settled)))
        self._commit(request, closing=False)
        for group in self._freeing:
            # Pages that have left the window are unlocked. Those that the next turn is unlikely to
            # need go first, so that they are also evicted first.
            if self.policy.rewind and settled <= request.prompt_length:
                request.table.drop_expendable(group, self.policy.expendable(request, group))
            request.table.slide(group, settled)
        if request.conversation and settled >= request.prompt_length:
            self.conversations.end_turn(request, self.cache.record(request))
        self.stats.publish(request)

    def shrink(self, request: Request, length: int) -> None:
        """Give back the slots from `length` on."""
        request.reserved = length
        request.table.truncate(length)
        self.stats.revert(request)

    def end(self, request: Request) -> None:
        """Commit the request's last tokens. Its pages are let go once no transfer uses them."""
        self._commit(request, closing=True)
        self.conversations.end_turn(request, None)
        if self.link:
            self.link.finish(request)
        request.reserved = request.history  # This cancels its part of any pending step.
        self.leaving[request.id] = request
        del self.live[request.id]
        self._free_leavers()

    def clear(self) -> None:
        """Forget all KV. Live requests begin again, once no load writes to their pages."""
        loading = self.transferring
        restarted = [request for request in self.live.values() if request.id not in loading]
        for request in restarted:
            request.table.truncate(0)
        self.conversations.close_all()
        self.cache.clear()
        for request in restarted:
            self._restart(request)

    def set_time(self, now: float) -> set[RequestId]:
        """Cancel overdue offers and transfers, and return the live requests that begin again."""
        if self.link is None:
            return set()
        self.link.cancel_overdue(now)
        restarted = self._restart_failed_loads(self.link)
        self._free_leavers()
        return restarted & self.live.keys()

    def begin_step(self, granted: dict[Request, range]) -> dict[RequestId, range]:
        """Tell the connector of a step. Returns its grants, less those whose load has failed."""
        failed: set[RequestId] = set()
        if self.link:
            self.link.begin_step(granted)
            failed = self._restart_failed_loads(self.link)
        return {request.id: span for request, span in granted.items() if request.id not in failed}

    def end_step(self, grants: Collection[Grant]) -> set[RequestId]:
        """Advance the requests of a step that has run. Skip and return those whose load failed."""
        failed = self._end_transfers(self.link, grants) if self.link else set()
        for grant in grants:
            if grant.request.id not in failed:
                self.advance(grant.request, grant.stop)
        return failed

    def _end_transfers(self, link: ConnectorLink, ran: Iterable[Grant]) -> set[RequestId]:
        """Act on the loads and saves that have ended. Returns the requests whose load failed."""
        failed = self._restart_failed_loads(link)
        link.end_step({grant.request.id for grant in ran} - failed)
        loaded = link.poll()
        failed |= self._restart_failed_loads(link)
        for request in loaded:
            if request.id not in failed and request.id in self.live:
                request.history = request.reserved
                request.external = 0
        self._free_leavers()
        return failed

    def _look_up(self, request: Request) -> None:
        branch = self.cache.look_up(request)
        end = request.prompt_length - request.lookahead
        request.commit_points = self.policy.commit_points(end, branch)
        self.stats.looked_up(request)

    def _prepare_load(self, request: Request) -> bool:
        """Find pages for the tokens that the connector loads, if the request has none yet.

        Returns whether a step may go on from those tokens.
        """
        end = request.history + request.external
        if request.reserved < end:
            span = range(request.history, end)
            if self._would_starve(request) or not self._allocate(request, span, loading=True):
                return False
            # The load skips blocks that have left the window by its end. A partly hit page among
            # them would stay half full, so it must not be kept and committed.
            for group in self._freeing:
                request.table.drop(group, group.stale(end))
            if self.link:
                self.link.pages_are_ready(request)
        # Only one step may build on a load that could still fail.
        is_loading = self.link is not None and request.id in self.link.loading
        return request.reserved == end and not is_loading

    def _would_starve(self, loader: Request) -> bool:
        """Whether this load could deadlock with others, none of which can be preempted."""
        rivals = self.link.rivals(loader) if self.link else []
        return bool(rivals) and not self.cache.has_room_for_prompts([loader, *rivals])

    def _allocate(self, request: Request, span: range, *, loading: bool = False) -> range | None:
        growth = self.cache.allocate(request, span.stop, loading=loading)
        if growth is None:
            return None
        if growth.copied:
            self.stats.copied(request)
        self.stats.allocated(request, span.start, span.stop, growth.pages)
        request.reserved = span.stop
        return span

    def _commit(self, request: Request, *, closing: bool) -> None:
        """Make reusable what the policy wants. `closing` is for a request that ends or forks."""
        end = self.policy.commit_end(request, closing=closing)
        if end > request.committed:
            will_write_more = not (request.prefill_only and end == request.prompt_length)
            self.cache.commit(request, end, copy_tail=self.policy.min_snapshot and will_write_more)

    def _restart_failed_loads(self, link: ConnectorLink) -> set[RequestId]:
        """Restart the requests whose load has failed, and return them.

        Loaded pages are private until their step has run, so no other request has read them.
        """
        failed = link.failed_loads()
        if failed:
            for request in self.live.values():
                if request.id in failed:
                    self._restart(request)
        return failed

    def _restart(self, request: Request) -> None:
        if self.link:
            self.link.forget(request)
        request.table.truncate(0)
        request.external = 0
        self._look_up(request)

    def _free_leavers(self) -> None:
        """Let go of the pages of each released request that no transfer uses any more."""
        busy = self.transferring
        for request_id in list(self.leaving):
            if request_id not in busy:
                self.cache.release(self.leaving.pop(request_id))


def _end_of_next_step(request: Request) -> int:
    """Return how far the next step may go: not past a commit point, nor the prompt's end."""
    start = request.reserved
    end = request.prompt_length if start < request.prompt_length else len(request.tokens)
    next_point = bisect_right(request.commit_points, start)
    if next_point < len(request.commit_points):
        return min(end, request.commit_points[next_point])
    return end
