"""What happens to a request from admission to release."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kvref.cache import PrefixCache
from kvref.config import KvCacheConfig
from kvref.connectors.link import ConnectorLink
from kvref.conversations import Conversations
from kvref.errors import InvalidRequestError
from kvref.group import Group
from kvref.keys import TokenArray
from kvref.notices import Notice
from kvref.policy import CommitPolicy
from kvref.request import Request, RequestId
from kvref.rows import Ints, LiveRequests
from kvref.stats import StatsBook
from kvref.step import Grant, Granted


class Lifecycle:
    def __init__(
        self,
        groups: Sequence[Group],
        config: KvCacheConfig,
        link: ConnectorLink | None,
        notify: Callable[[Notice], None],
    ) -> None:
        self._freeing = [group for group in groups if group.frees_blocks]
        self.link = link
        self.cache = PrefixCache(groups, config)
        self.policy = CommitPolicy(config, groups, notify)
        # More conversations than pages cannot all have one, so the rest are not worth tracking.
        capacity = max(1024, *(group.pool.total for group in groups))
        turns = config.block_reuse_config.max_num_turns
        self.conversations = Conversations(turns, capacity, notify)
        self.stats = StatsBook(groups)
        self.live = LiveRequests(groups, self.stats)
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

    def fork(self, parent: Request, child_id: RequestId) -> None:
        # With all that they share committed, neither has to know what the other commits later.
        self._commit(parent, closing=True)
        own: dict[str, Any] = {"conversation": None, "pending": [], "totals": {}, "_hashes": []}
        self.live[child_id] = replace(parent, id=child_id, tokens=parent.tokens[:], **own)
        self.cache.share(parent, self.live[child_id])

    def append(self, rows: Ints, sampled: TokenArray) -> None:
        """Add a token to each row, or to none if one of them may not have it."""
        live, tokens = self.live, np.frombuffer(sampled, np.uint32)
        if len(tokens) != len(rows):
            raise InvalidRequestError(f"{len(tokens)} tokens were sampled for {len(rows)} rows")
        if np.count_nonzero(is_slow := live.length[rows] >= live.end[rows]):
            slow = [live.leave(request) for request in live.requests[rows[is_slow]].tolist()]
            for request in slow:
                request.check_can_generate(1)
            for request, token in zip(slow, tokens[is_slow].tolist(), strict=True):
                request.tokens.append(token)
                if (end := self.fast_path_end(request)) > request.reserved:
                    live.enter(request, end)
            rows, tokens = rows[~is_slow], tokens[~is_slow]
        live.append(rows, tokens)

    def fast_path_end(self, request: Request) -> int:
        """Up to this length its steps leave nothing to commit, to copy or to free."""
        is_ready = request.resident and request.borrowed is None and not request.pending
        if self.link or request.history < request.prompt_length or not is_ready:
            return 0
        ends = [group.next_stale(request.history) - 1 for group in self._freeing]
        return min([request.max_length, *ends])

    def reserve(self, rows: Ints, counts: Sequence[int] | Ints) -> Granted:
        live, refused = self.live, []
        starts, stops, slow = live.reserve(rows)
        for index in slow:
            if span := self.grant(live.leave(live.requests[rows.item(index)]), int(counts[index])):
                starts[index], stops[index] = span.start, span.stop
            else:
                refused.append(index)
        time = live.time if len(slow) < len(rows) else None
        if refused:
            rows, starts, stops = np.delete([rows, starts, stops], refused, axis=1)
        return Granted(live, rows, starts, stops, time)

    def grant(self, request: Request, count: int) -> range | None:
        """Reserve the request's next tokens, or none if there is no room or it has to wait."""
        if request.external and not self._may_run_after_load(request):
            return None
        start, points = request.reserved, request.commit_points
        end = request.prompt_length if start < request.prompt_length else len(request.tokens)
        stop = min(start + count, end)
        if (ahead := bisect_right(points, start)) < len(points):
            stop = min(stop, points[ahead])
        # A snapshot must be copied before the next step may overwrite it.
        awaits_snapshot = request.history + request.external < start and start in points
        if start == stop or awaits_snapshot:
            return None
        return self._allocate(request, range(start, stop))

    def advance(self, request: Request, history: int) -> None:
        """The request has this much KV now: commit what is due, and let go of what is stale."""
        request.history, request.external = history, 0
        settled = request.settled
        if self.policy.min_snapshot:
            for group in self._freeing:
                request.table.drop(group, group.stale(group.kind.earliest_resume(settled)))
        self._commit(request, closing=False)
        for group in self._freeing:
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
        self._commit(request, closing=True)
        self.conversations.end_turn(request, None)
        if self.link:
            self.link.finish(request)
        request.reserved = request.history  # No step that still names it can be reported.
        self.leaving[request.id] = request
        del self.live[request.id]
        self._free_leavers()

    def clear(self) -> None:
        """Forget all KV. Live requests begin again, once no load writes to their pages."""
        loading = self.link.transferring if self.link else ()
        restarted = [request for request in self.live.values() if request.id not in loading]
        for request in restarted:
            request.table.truncate(0)
        self.conversations.close_all()
        self.cache.clear()
        for request in restarted:
            self._restart(request)

    def begin_step(self, granted: Granted) -> Granted:
        """Returns what stands: the load of a request may have failed already."""
        if not self.link:
            return granted
        self.link.begin_step({who: range(*span) for who, *span in granted.grants().values()})
        if failed := self._restart_failed_loads(self.link):
            return Granted.of({k: v for k, v in granted.items() if k not in failed}, self.live)
        return granted

    def end_step(self, grants: Collection[Grant]) -> set[RequestId]:
        """Returns the requests whose load has failed, and for which the step counts for nothing."""
        failed = self._end_transfers(self.link, grants) if self.link else set()
        for request, _, stop in grants:
            if request.id not in failed:
                self.advance(request, stop)
        return failed

    def _end_transfers(self, link: ConnectorLink, ran: Iterable[Grant]) -> set[RequestId]:
        failed = self._restart_failed_loads(link)
        link.end_step({request.id for request, _, _ in ran} - failed)
        loaded = link.poll()
        failed |= self._restart_failed_loads(link)
        for request in loaded:
            if request.id not in failed and request.id in self.live:
                request.history, request.external = request.reserved, 0
        self._free_leavers()
        return failed

    def _look_up(self, request: Request) -> None:
        branch = self.cache.look_up(request)
        request.commit_points = self.policy.commit_points(request.prompt_length, branch)
        self.stats.looked_up(request)

    def _may_run_after_load(self, request: Request) -> bool:
        """Find pages for the tokens that the connector loads, if the request has none yet."""
        end = request.history + request.external
        if request.reserved < end:
            span = range(request.history, end)
            if self._would_starve(request) or not self._allocate(request, span, loading=True):
                return False
            # What is stale by then is not loaded, so a page that was hit in part stays half full.
            for group in self._freeing:
                request.table.drop(group, group.stale(end))
            if self.link:
                self.link.pages_are_ready(request)
        # Only one step may build on a load that could still fail.
        return request.reserved == end and not (self.link and request.id in self.link.loading)

    def _would_starve(self, loader: Request) -> bool:
        """A load is not preempted, so several begin only if all their prompts can be finished."""
        rivals = self.link.rivals(loader) if self.link else []
        return bool(rivals) and not self.cache.has_room_for_prompts([loader, *rivals])

    def _allocate(self, request: Request, span: range, *, loading: bool = False) -> range | None:
        if (growth := self.cache.allocate(request, span.stop, loading=loading)) is None:
            return None
        if growth.copied:
            self.stats.copied(request)
        self.stats.allocated(request, span.start, span.stop, growth.pages)
        request.reserved = span.stop
        return span

    def _commit(self, request: Request, *, closing: bool) -> None:
        if (end := self.policy.commit_end(request, closing=closing)) > request.committed:
            is_end = request.prefill_only and end == request.prompt_length
            self.cache.commit(request, end, copy_tail=self.policy.min_snapshot and not is_end)

    def _restart_failed_loads(self, link: ConnectorLink) -> set[RequestId]:
        """Loaded pages are private until their step has run, so no other request has read them."""
        failed = link.failed_loads()
        for request in [r for r in self.live.values() if r.id in failed] if failed else ():
            self._restart(request)
        return failed

    def _restart(self, request: Request) -> None:
        if self.link:
            self.link.forget(request)
        request.table.truncate(0)
        request.external = 0
        self._look_up(request)

    def _free_leavers(self) -> None:
        busy = self.link.transferring if self.link else ()
        for request_id in [name for name in self.leaving if name not in busy]:
            self.cache.release(self.leaving.pop(request_id))
