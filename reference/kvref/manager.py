"""The calls that a serving engine makes."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from kvref import notices
from kvref.cache import PrefixCache
from kvref.config import LlmArgs
from kvref.connector import KvCacheConnectorScheduler
from kvref.conversations import CommittedBlockRecord, Conversations
from kvref.errors import (
    DuplicateRequestError,
    InvalidRequestError,
    InvalidSetupError,
    RequestTooLongError,
    UnknownRequestError,
)
from kvref.events import Removed, Stored
from kvref.keys import Media, ReuseScope, Tokens, token_array
from kvref.layers import Layer
from kvref.link import ConnectorLink
from kvref.notices import Notice
from kvref.pages import Copy, Usage
from kvref.policy import CommitPolicy
from kvref.request import Request, RequestId
from kvref.sizing import make_groups
from kvref.stats import Stats, StatsBook

if TYPE_CHECKING:
    from kvref.storage import Storage


class Step(NamedTuple):
    granted: Mapping[Any, range]
    """The positions that each request computes. A request that got nothing is left out."""
    copies: Sequence[Copy] = ()
    """The page copies that come before the step. A manager with tensors has made them."""


class KVCacheManager:
    """A paged KV cache. Admit requests; then `reserve`, run the model, and call `computed`."""

    def __init__(
        self,
        llm_args: LlmArgs | Mapping[str, Any],
        layers: Sequence[Layer],
        *,
        device: str | None = None,
        tensors: bool = True,
        connector: KvCacheConnectorScheduler | None = None,
        on_notice: Callable[[Notice], None] = notices.log,
    ) -> None:
        """With `tensors=False` the manager only keeps the books, and never imports torch."""
        try:
            self.llm_args = LlmArgs.model_validate(llm_args)
        except ValidationError as error:
            raise InvalidSetupError(str(error)) from error
        config = self.llm_args.kv_cache_config
        self._storage: Storage | None = None
        if tensors:
            from kvref import storage

            place = storage.pick_device(device)
            self.groups = make_groups(config, layers, storage.free_gpu_bytes(place))
            self._storage = storage.Storage(self.groups, layers, config.dtype, place)
        else:
            self.groups = make_groups(config, layers, None)
        self._copies: list[Copy] = []
        self._cache = PrefixCache(self.groups, config, self._copies)
        has_state = any(group.kind.folds for group in self.groups)
        self.policy = CommitPolicy(config, has_state=has_state, notify=on_notice)
        # More conversations than pages cannot all have one, so the rest are not worth tracking.
        capacity = max(1024, *(group.pool.size for group in self.groups))
        max_turns = config.block_reuse_config.max_num_turns
        self._conversations = Conversations(max_turns, capacity, on_notice)
        self._stats = StatsBook(self.groups)
        self._link = ConnectorLink(connector, self.groups) if connector else None
        self._live: dict[RequestId, Request] = {}

    @property
    def storage(self) -> "Storage":
        if self._storage is None:
            raise InvalidSetupError("this manager was made with tensors=False")
        return self._storage

    def probe_reuse(
        self, scope: ReuseScope | None, tokens: Tokens, media: Iterable[Media] = ()
    ) -> int:
        """How many of these tokens are reusable now. Holds nothing and changes nothing."""
        return self._cache.probe(scope or ReuseScope(), token_array(tokens), media)

    def probe_prefix_match_length(
        self, tokens: Tokens, lora_task_id: int | None = None, cache_salt: str | None = None
    ) -> int:
        """`probe_reuse` for routers. To predict an admission, leave out the prompt's last token."""
        return self.probe_reuse(ReuseScope(lora_task_id, cache_salt), tokens)

    def admit(
        self,
        request_id: RequestId,
        tokens: Tokens,
        *,
        scope: ReuseScope | None = None,
        media: Iterable[Media] = (),
        conversation: str | None = None,
        prefill_only: bool = False,
        expected_prompt_length: int | None = None,
    ) -> int:
        """Take a request, hold its hit, and return how many tokens it need not compute.

        `prefill_only` promises that the prompt's final chunk is the end (upstream's `is_end`), so
        its last page and state are moved into the cache instead of being copied.
        """
        if request_id in self._live:
            raise DuplicateRequestError(f"request {request_id!r} is already live")
        prompt, media = token_array(tokens), tuple(media)
        if not prompt:
            raise InvalidRequestError(f"request {request_id!r} has an empty prompt")
        if conversation is not None and not conversation.strip():
            raise InvalidRequestError(f"request {request_id!r} has a blank conversation id")
        self._check_fits(request_id, len(prompt))
        symbols = self._cache.symbols.intern(prompt, media)
        request = self._live[request_id] = Request(
            request_id,
            prompt,
            len(prompt),
            scope or ReuseScope(),
            media,
            symbols,
            len(prompt) if expected_prompt_length is None else expected_prompt_length,
            prefill_only,
        )
        request.commit_points = self.policy.commit_points(len(prompt), self._cache.look_up(request))
        self._stats.looked_up(request)
        if conversation and self.policy.min_snapshot and self.policy.name == "per_conversation":
            self._conversations.begin_turn(conversation.strip(), request)
        if self._link:
            self._link.look_up(request)
        return request.history + request.external

    def append(self, sampled: Mapping[Any, int]) -> None:
        """Add a generated token to each of these requests."""
        requests, tokens = self._find(sampled), token_array(sampled.values())
        for request in requests:
            if request.reserved < request.prompt_length:
                raise InvalidRequestError(f"request {request.id!r} has not finished its prompt")
            if request.prefill_only:
                raise InvalidRequestError(f"request {request.id!r} was admitted as prefill_only")
            self._check_length(request.id, len(request.tokens) + 1)
        for request, token in zip(requests, tokens, strict=True):
            request.tokens.append(token)

    def reserve(self, wanted: Mapping[Any, int]) -> Step:
        """Find slots for up to this many more tokens of each request, in the order given.

        A request that does not fit gets nothing and keeps what it has.
        """
        requests = self._find(wanted)
        if not all(isinstance(count, int) and count > 0 for count in wanted.values()):
            raise InvalidRequestError(f"token counts must be positive integers: {dict(wanted)}")
        granted = {}
        for request, count in zip(requests, wanted.values(), strict=True):
            if span := self._grant(request, count):
                granted[request] = span
        copies, self._copies[:] = self._copies[:], []
        if self._storage:
            self._storage.run(copies)
        if self._link:
            self._link.begin_step(granted)
        return Step({request.id: span for request, span in granted.items()}, copies)

    def computed(self, step: Step) -> None:
        """The model has run this step."""
        spans = list(zip(self._find(step.granted), step.granted.values(), strict=True))
        for request, span in spans:
            if not request.history + request.external == span.start < span.stop <= request.reserved:
                raise InvalidRequestError(f"request {request.id!r} has no {span} next in line")
        for request, span in spans:
            request.history, request.external = span.stop, 0
            self._advance(request)

    def revert(self, step: Step) -> None:
        """Give back the last step that was reserved. It must not run, but its copies must."""
        spans = list(zip(self._find(step.granted), step.granted.values(), strict=True))
        for request, span in spans:
            if not request.history <= span.start < span.stop == request.reserved:
                raise InvalidRequestError(f"{span} is not what {request.id!r} reserved last")
        for request, span in spans:
            request.reserved = span.start - request.external * (
                span.start == request.history + request.external
            )
            request.table.truncate(span.start)
            self._stats.revert(request)

    def release(self, request_id: RequestId) -> None:
        """End a request, whether it finished, was aborted or is preempted."""
        (request,) = self._find([request_id])
        self._commit(request, closing=True)
        if self._link:
            self._link.finish(request)
        self._conversations.end_turn(request, None)
        request.table.truncate(0)
        del self._live[request_id]

    def record_committed_blocks(self, request_id: RequestId) -> CommittedBlockRecord | None:
        """A record of what the request has committed, as `per_conversation` makes for each turn."""
        return self._cache.record(*self._find([request_id]))

    def close_conversation(self, conversation: str) -> None:
        """Release all of a conversation's records. One that is not open is left alone."""
        self._conversations.close(conversation.strip())

    def take_stats(self) -> Stats:
        """The counts of the steps that have run since the last call."""
        return self._stats.take_iteration()

    def request_stats(self, request_id: RequestId) -> Stats:
        return Stats(**self._find([request_id])[0].totals)

    def take_events(self) -> list[Stored | Removed]:
        """The events since the last call. There are none unless `event_buffer_max_size` is set."""
        return self._cache.events.take() if self._cache.events else []

    def slots(self, request_id: RequestId, group: int, start: int, stop: int) -> NDArray[np.int64]:
        """The slot of each position in `[start, stop)`; negative where there is no page."""
        (request,) = self._find([request_id])
        if not (0 <= start <= stop <= request.reserved and 0 <= group < len(self.groups)):
            raise InvalidRequestError(
                f"request {request_id!r} has slots for [0, {request.reserved}) in "
                f"{len(self.groups)} groups, not for [{start}, {stop}) in group {group}"
            )
        return request.table.slots(self.groups[group], start, stop)

    def usage(self) -> list[Usage]:
        """The page counts of each group's pool."""
        return [group.pool.usage() for group in self.groups]

    def _find(self, ids: Iterable[RequestId]) -> list[Request]:
        try:
            return [self._live[request_id] for request_id in ids]
        except KeyError as error:
            raise UnknownRequestError(f"request {error} is not live") from None

    def _check_length(self, request_id: RequestId, length: int) -> None:
        if (limit := self.llm_args.max_seq_len) and length > limit:
            raise RequestTooLongError(
                f"request {request_id!r} would have {length} tokens, and max_seq_len is {limit}"
            )

    def _check_fits(self, request_id: RequestId, length: int) -> None:
        self._check_length(request_id, length)
        for group in self.groups:
            needed = group.written(0, length)[-1] + 1 - len(group.stale(length - 1))
            if needed > group.pool.size:
                raise RequestTooLongError(
                    f"request {request_id!r} needs {needed} pages at once for its {length} "
                    f"tokens, and the pool has {group.pool.size}"
                )

    def _grant(self, request: Request, count: int) -> range | None:
        start = max(request.reserved, request.history + request.external)
        stop = min(start + count, len(request.tokens))
        if (ahead := bisect_right(request.commit_points, start)) < len(request.commit_points):
            stop = min(stop, request.commit_points[ahead])
        # A snapshot must be copied before the next step may overwrite it.
        awaits_snapshot = request.history < request.reserved and start in request.commit_points
        if start == stop or awaits_snapshot:
            return None
        wanted = [group.written(start, stop) for group in self.groups]
        if request.external:
            wanted = [np.union1d(wanted[g.index], g.needed(start)) for g in self.groups]
        if (growth := self._cache.allocate(request, stop, wanted)) is None:
            return None
        self._stats.allocated(request, range(start, stop), *growth)
        request.reserved = stop
        return range(start, stop)

    def _advance(self, request: Request) -> None:
        """The request's history has grown: commit what is due, and let go of what is stale."""
        history = request.history
        if self.policy.min_snapshot:
            for group in self.groups:
                request.table.drop(group, group.stale(group.kind.earliest_resume(history)))
        self._commit(request, closing=False)
        for group in self.groups:
            request.table.drop(group, group.stale(history))
        if request.conversation and history >= request.prompt_length:
            self._conversations.end_turn(request, self._cache.record(request))
        self._stats.publish(request)

    def _commit(self, request: Request, *, closing: bool) -> None:
        if (end := self.policy.commit_end(request, closing=closing)) > request.committed:
            is_end = request.prefill_only and end == request.prompt_length
            self._cache.commit(request, end, copy_tail=self.policy.min_snapshot and not is_end)
