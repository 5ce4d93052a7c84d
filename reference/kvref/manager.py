"""The calls that a serving engine makes. Each checks its arguments, and `Lifecycle` acts."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from kvref import speculation
from kvref.arguments import conversation_id, instance, integer, integer_below, token_counts
from kvref.config import LlmArgs
from kvref.connectors.hooks import KvCacheLayout
from kvref.connectors.link import ConnectorLink, Halves, load_connector
from kvref.conversations import CommittedBlockRecord
from kvref.errors import (
    DuplicateRequestError,
    InvalidRequestError,
    InvalidSetupError,
    KVCacheError,
    UnknownRequestError,
)
from kvref.events import Removed, Stored
from kvref.group import Group, blocks_for
from kvref.keys import Media, ReuseScope, Tokens, checked_media, checked_scope, token_array
from kvref.layers import Layer
from kvref.lifecycle import Lifecycle
from kvref.lora import LoraName, LoraNames
from kvref.notices import Notice, log
from kvref.pages import CachedPage, Copy, Usage
from kvref.ranks import Allgather, Ranks
from kvref.request import Request, RequestId
from kvref.retention import DEFAULT_PRIORITY, HIGHEST_PRIORITY, RetentionRange, checked_ranges
from kvref.settings import checked_layers, checked_model, common_to_ranks, read_settings
from kvref.sizing import make_groups
from kvref.stats import Stats
from kvref.step import Grant, SlotCopy, Step

if TYPE_CHECKING:
    import torch

    from kvref.storage import Storage


class PlainManager:
    """A paged KV cache. Admit requests; then `reserve`, run the model, and call `computed`."""

    def __init__(
        self,
        llm_args: LlmArgs | Mapping[str, Any],
        layers: Sequence[Layer],
        *,
        device: str | None = None,
        tensors: bool = True,
        kv_layout: Literal["NHD", "HND"] = "NHD",
        model: str | None = None,
        lora_name: LoraName | None = None,
        rank: tuple[int, int] | None = None,
        connector: Halves | None = None,
        allgather: Allgather | None = None,
        transfer_timeout: float | None = None,
        on_notice: Callable[[Notice], None] = log,
    ) -> None:
        """With `tensors=False` the manager holds no KV, and never imports torch.

        `kv_layout` says whether a page has its slots (N) or its heads (H) outermost in memory.
        `connector` is a scheduler and a worker, to use in place of `kv_connector_config`. The keys
        of a connector's store hold `model`, which names the weights, and `lora_name(id)`, which
        names a LoRA adapter. The KV of an adapter without a name is shared with no other engine.

        Tensor-parallel ranks pass their collective as `allgather`, and all make the same calls,
        beginning with this one. `rank`, as `(index, count)`, is checked against it.

        With a `transfer_timeout`, in seconds, `set_time` gives up older offers and transfers.
        """
        layers = checked_layers(layers)
        model = checked_model(model)
        self.llm_args = read_settings(llm_args, layers, on_notice)
        config = self.llm_args.kv_cache_config
        halves = load_connector(self.llm_args, connector)

        ranks = Ranks(rank, allgather)
        ranks.require_same(common_to_ranks(self.llm_args, layers))
        ranks.require_same({"having a connector": halves is not None, "timeout": transfer_timeout})
        if halves and not all(layer.kind.is_cached for layer in layers):
            raise InvalidSetupError("a model with an UncachedWindow takes no connector")
        self._lora_names = LoraNames(lora_name, ranks.engine_id)

        self._now: float = 0
        self._copies: list[Copy] = []
        self._storage: Storage | None = None
        if tensors:
            from kvref import storage

            place = storage.pick_device(device)
            free_bytes = storage.free_gpu_bytes(place)
            self.groups = make_groups(config, layers, free_bytes, ranks, self._copies)
            self._storage = storage.Storage(self.groups, layers, config, place, kv_layout)
        else:
            self.groups = make_groups(config, layers, None, ranks, self._copies)

        layout = KvCacheLayout(model, layers, self.groups, self._storage, ranks.rank)
        link = ConnectorLink(halves, layout, ranks, transfer_timeout) if halves else None
        self._lookahead = int(any(layer.is_draft for layer in layers))
        self._lifecycle = Lifecycle(self.groups, config, link, on_notice)
        self._cache = self._lifecycle.cache
        self._live = self._lifecycle.live
        self.policy = self._lifecycle.policy

    @property
    def storage(self) -> "Storage":
        if self._storage is None:
            raise InvalidSetupError("this manager was made with tensors=False")
        return self._storage

    @property
    def transferring(self) -> set[RequestId]:
        """The requests, live or released, that a connector is still loading or saving."""
        return self._lifecycle.transferring

    def probe_reuse(
        self, scope: ReuseScope | None, tokens: Tokens, media: Iterable[Media] = ()
    ) -> int:
        """How many of these tokens are reusable now. Holds nothing and changes nothing."""
        lookup = checked_scope(scope), token_array(tokens), checked_media(media)
        return self._cache.probe(*lookup, self._lookahead)

    def probe_prefix_match_length(
        self, tokens: Tokens, lora_task_id: int | None = None, cache_salt: str | None = None
    ) -> int:
        """`probe_reuse` for routers. To predict an admission, leave out the prompt's last token."""
        return self.probe_reuse(ReuseScope(lora_task_id, cache_salt), tokens)

    def prefix_in_flight(
        self,
        request_id: RequestId,
        scope: ReuseScope | None,
        tokens: Tokens,
        media: Iterable[Media] = (),
    ) -> int:
        """How many more of these tokens will be reusable once a live request has its prompt's KV.

        A scheduler may hold a prompt back while this is above 0. It must ask again at each step,
        and only about the requests that it runs, so that none waits for one that has ended.
        """
        request = self._request_for_call(request_id)
        lookup = checked_scope(scope), token_array(tokens), checked_media(media)
        if request.history >= request.prompt_length:
            return 0
        shared = self._cache.shared_with(request, *lookup)
        expected = self.policy.last_hit_within(request, shared)
        if expected <= request.committed:  # If that much is not cached now, it never will be.
            return 0
        return max(0, expected - self._cache.probe(*lookup, self._lookahead))

    def admit(
        self,
        request_id: RequestId,
        tokens: Tokens,
        *,
        scope: ReuseScope | None = None,
        media: Iterable[Media] = (),
        conversation: str | None = None,
        priority: int = DEFAULT_PRIORITY,
        retention: Sequence[RetentionRange] = (),
        prefill_only: bool = False,
        expected_prompt_length: int | None = None,
    ) -> int:
        """Take a request, lock its cached prefix, and return how many tokens it need not compute.

        Pages of a lower `priority`, from 0 to 100, are evicted first. `retention` gives ranges
        of tokens other priorities, each for good or for a time.
        `prefill_only` promises that the request will generate nothing, so its last page and state
        are moved into the cache instead of being copied. In the statistics, the blocks from
        `expected_prompt_length` on count as generated, as for a request that was preempted.
        """
        self._check_is_new(request_id)
        scope = checked_scope(scope)
        prompt = token_array(tokens)
        if not prompt:
            raise InvalidRequestError(f"request {request_id!r} has an empty prompt")
        if conversation is not None:
            conversation = conversation_id(conversation)
        if conversation == "":
            raise InvalidRequestError(f"request {request_id!r} has a blank conversation id")
        expected = len(prompt) if expected_prompt_length is None else expected_prompt_length
        request = Request(
            request_id,
            prompt,
            prompt_length=len(prompt),
            scope=scope,
            shared_scope=self._lora_names.shared_scope(scope),
            media=checked_media(media),
            expected_prompt_length=integer("expected_prompt_length", expected),
            prefill_only=prefill_only,
            max_length=self.llm_args.max_seq_len or sys.maxsize,
            priority=integer_below("a priority", priority, HIGHEST_PRIORITY + 1),
            retention=checked_ranges(retention),
            lookahead=self._lookahead,
        )
        request.check_length(len(prompt))
        self._cache.check_fits(request)
        if request.media:
            request.symbols = self._cache.symbols.intern(prompt, request.media)
        self._lifecycle.begin(request, conversation)
        return request.history + request.external

    def append(self, sampled: Mapping[Any, int]) -> None:
        """Add a generated token to each of these requests."""
        instance("the sampled tokens", sampled, Mapping)
        requests = [self._request_for_call(request_id) for request_id in sampled]
        self._lifecycle.append(requests, token_array(sampled.values()))

    def reserve(self, wanted: Mapping[Any, int]) -> Step:
        """Find slots for up to this many more tokens of each request, in the order given.

        A request that does not fit gets nothing and keeps what it has.
        """
        counts = token_counts(wanted)
        requests = [self._request_for_call(request_id) for request_id in wanted]
        granted = {}
        for request, count in zip(requests, counts, strict=True):
            span = self._lifecycle.grant(request, count)
            if span:
                granted[request] = span
        # The copies run first, as a connector's load may overwrite the source of one.
        copies = self._run_copies()
        return Step(self._lifecycle.begin_step(granted), copies)

    @contextmanager
    def layer(self, index: int) -> Iterator["torch.Tensor"]:
        """Wrap one layer's forward pass: yield its pages, between a connector's layer hooks."""
        link = self._lifecycle.link
        pages = self.storage.kv(index)
        if link:
            link.worker.wait_for_layer_load(index, link.stream)
        yield pages
        if link:
            link.worker.save_kv_layer(index, link.stream)

    def computed(self, step: Step) -> set[RequestId]:
        """Report that the model has run this step, which must be the oldest reserved one.

        Returns the requests whose load has failed. Discard their output: they begin again.
        """
        grants = self._grants(step)
        self._check_are_next(grants)
        self._check_connector_expects(grants, "oldest")
        return self._lifecycle.end_step(grants)

    def release(self, request_id: RequestId) -> None:
        """End a request, whether it finished, was aborted or is preempted."""
        self._lifecycle.end(self._request_for_call(request_id))

    def revert(self, step: Step) -> None:
        """Give back the last step that was reserved. Skip its forward pass, but not its copies."""
        grants = self._grants(step)
        for request, start, stop in grants:
            if not request.history <= start < stop == request.reserved:
                raise self._misplaced(request, f"did not reserve {range(start, stop)} last")
        self._check_connector_expects(grants, "newest")
        for grant in grants:
            self._lifecycle.shrink(grant.request, grant.start)
        if self._lifecycle.link:
            self._lifecycle.link.cancel_step()

    def fork(self, request_id: RequestId, child_id: RequestId) -> None:
        """Add a request that goes on from the same tokens, for a parallel sample or a beam."""
        request = self._request_for_call(request_id)
        self._check_is_new(child_id)
        request.check_can_generate(0)
        if request.history < len(request.tokens):
            raise InvalidRequestError(f"request {request_id!r} has tokens left to compute")
        if self._lookahead:
            raise InvalidRequestError("forks cannot share a draft model's entry for the next token")
        self._lifecycle.fork(request, child_id)

    def propose(self, request_id: RequestId, drafts: Tokens) -> None:
        """Add draft tokens, to be reserved and computed like others, then settled by `accept`."""
        request = self._request_for_call(request_id)
        tokens = token_array(drafts)
        if self._lifecycle.link and any(group.kind.is_recurrent for group in self.groups):
            raise InvalidRequestError("a recurrent model with a connector takes no drafts")
        request.check_can_generate(len(tokens))
        request.tokens += tokens
        request.drafts = len(tokens)
        request.table.expect_drafts(range(request.reserved, len(request.tokens)))

    def accept(self, request_id: RequestId, count: int) -> None:
        """Keep this many of the request's drafts, and rewind the rest."""
        request = self._request_for_call(request_id)
        if integer("a count of drafts", count) not in range(request.drafts + 1):
            raise InvalidRequestError(f"{request_id!r} has {request.drafts} drafts, not {count!r}")
        self.accept_path(request_id, range(count))

    def accept_path(self, request_id: RequestId, path: Sequence[int]) -> list[SlotCopy]:
        """Keep these drafts, such as one path through a tree, and move them to consecutive slots.

        Returns the moves. A manager with tensors has made them.
        """
        request = self._request_for_call(request_id)
        request.check_is_between_steps()
        instance("a path", path, Iterable)
        path = [integer("the index of a draft", draft) for draft in path]
        moves = speculation.moves_for(request, path, self.groups)
        copies = []
        for group in self.groups:
            own = speculation.slot_copies(request, moves, group)
            self._copy_slots(group, own)
            copies += own
        length = speculation.keep(request, path, moves)
        self._lifecycle.shrink(request, length)
        self._lifecycle.advance(request, length)
        return copies

    def suspend(self, request_id: RequestId) -> None:
        """Move a request's unshared pages to a lower tier. Its next grant brings them back."""
        request = self._request_for_call(request_id)
        request.check_is_between_steps()
        request.table.offload()
        request.resident = False

    def reset(self) -> None:
        """Forget every cached prefix, in all tiers, and every conversation."""
        busy = [*self._live, *self._lifecycle.leaving]
        if busy:
            raise InvalidRequestError(f"the cache cannot be reset while {busy[0]!r} holds pages")
        self._lifecycle.clear()

    def update_weights(self, model: str | None = None) -> None:
        """Forget all KV, because the model's or a LoRA adapter's weights have changed.

        Live requests begin again from position 0, and `lora_name` is asked again. With a connector,
        `model` must be a new name for the weights, and a load under way counts as failed.
        """
        requests = [self._request_for_call(request_id) for request_id in self._live]
        for request in requests:
            if request.drafts or request.reserved > request.history + request.external:
                raise InvalidRequestError(f"{request.id!r} has a step or drafts under way")
        lora_names = self._lora_names.for_new_weights()
        scopes = {request: lora_names.shared_scope(request.scope) for request in requests}
        if self._lifecycle.link:
            self._lifecycle.link.rename_model(checked_model(model))
        self._lora_names = lora_names
        for request, shared_scope in scopes.items():
            request.set_shared_scope(shared_scope)
        self._lifecycle.clear()

    def set_time(self, seconds: float) -> set[RequestId]:
        """Set the clock, between steps. The time must not go back, nor differ between ranks.

        Priorities that have run out return to the default. Offers and transfers that are older than
        `transfer_timeout` are cancelled. Returns the live requests that must begin again because
        their load was cancelled.
        """
        instance("a time", seconds, Real)
        if not seconds >= self._now:
            raise InvalidRequestError(f"the time cannot go back from {self._now} to {seconds}")
        link = self._lifecycle.link
        if link and link.steps:
            raise InvalidRequestError("call set_time between steps: a reserved step has yet to run")
        self._now = seconds
        for group in self.groups:
            group.pool.set_time(seconds)
        return self._lifecycle.set_time(seconds)

    def record_committed_blocks(self, request_id: RequestId) -> CommittedBlockRecord | None:
        """A record of what the request has committed, as `per_conversation` makes for each turn."""
        return self._cache.record(self._request_for_call(request_id))

    def close_conversation(self, conversation: str, scope: ReuseScope | None = None) -> None:
        """Release the records of the conversation that has this id in this scope, if it is open."""
        self._lifecycle.conversations.close(checked_scope(scope), conversation_id(conversation))

    def take_stats(self) -> Stats:
        """The counts of the steps that have run since the last call."""
        return self._lifecycle.stats.take_iteration()

    def request_stats(self, request_id: RequestId) -> Stats:
        return Stats(**self._request_for_call(request_id).totals)

    def take_events(self) -> list[Stored | Removed]:
        """The events since the last call. There are none unless `event_buffer_max_size` is set."""
        return self._cache.events.take() if self._cache.events else []

    def slots(self, request_id: RequestId, group: int, start: int, stop: int) -> NDArray[np.int64]:
        """The slot of each position in `[start, stop)`; negative where there is no page."""
        request = self._request_for_call(request_id)
        if not 0 <= integer("start", start) <= integer("stop", stop) <= request.reserved:
            raise InvalidRequestError(
                f"request {request_id!r} has slots for [0, {request.reserved}), "
                f"not for [{start}, {stop})"
            )
        return request.table.slots(self._group(group), start, stop)

    def block_table(self, step: Step, group: int = 0) -> "torch.Tensor":
        """On the device, the int32 `[request, block]` table that paged-attention kernels take.

        Rows are in the step's order. A block that has no page is padded with 0.
        """
        grants = self._grants(step)
        self._check_are_pending(grants)
        chosen = self._group(group)
        longest = max((grant.stop for grant in grants), default=0)
        table = np.zeros((len(grants), blocks_for(longest, chosen.tokens_per_block)), np.int32)
        for row, grant in zip(table, grants, strict=True):
            pages = grant.request.table.up_to(grant.stop)[chosen.index]
            row[: len(pages)] = np.maximum(chosen.pool.physical[pages], 0)
        return self.storage.upload(chosen.for_kernels(table))

    def slot_mapping(self, step: Step, group: int = 0) -> "torch.Tensor":
        """On the device, the int64 slot of each token of the step, request after request."""
        grants = self._grants(step)
        self._check_are_pending(grants)
        chosen = self._group(group)
        runs = [request.table.slots(chosen, start, stop) for request, start, stop in grants]
        return self.storage.upload(np.concatenate([np.empty(0, np.int64), *runs]))

    def usage(self, tier: int = 0) -> list[Usage]:
        """The page counts of each group: on the device, or in a tier below it."""
        tier = integer_below("a tier", tier, len(self.groups[0].pool.tiers))
        return [group.pool.tiers[tier].usage() for group in self.groups]

    def cached_pages(self, group: int = 0) -> list[CachedPage]:
        """The group's reusable pages, whether or not a request holds them, in all tiers."""
        chosen = self._group(group)
        # A copy runs only with the next step. Until then its contents lie at its source.
        origins: dict[int, int] = {}
        for copy in self._copies:
            if copy.group == chosen.index:
                sources = [origins.get(source, source) for source in copy.sources.tolist()]
                origins.update(zip(copy.targets.tolist(), sources, strict=True))
        pages = []
        for page, tokens in self._cache.pages(chosen):
            physical = chosen.pool.physical.item(page)
            pages.append(CachedPage(origins.get(physical, physical), tokens))
        return pages

    def _group(self, index: int) -> Group:
        return self.groups[integer_below("a group", index, len(self.groups))]

    def _request_for_call(self, request_id: RequestId) -> Request:
        """The live request that a call names. Every call gets its requests from here."""
        try:
            return self._live[request_id]
        except KeyError:
            raise UnknownRequestError(f"request {request_id!r} is not live") from None
        except TypeError:
            raise UnknownRequestError(f"{request_id!r} is not hashable, as an id must be") from None

    def _grants(self, step: Step) -> list[Grant]:
        instance("a step", step, Step)
        return [
            Grant(self._request_for_call(request_id), span.start, span.stop)
            for request_id, span in step.granted.items()
        ]

    def _run_copies(self) -> list[Copy]:
        """Make the page copies that have been planned since the last step, and return them."""
        copies = self._copies.copy()
        self._copies.clear()
        if self._storage:
            self._storage.run(copies)
        return copies

    def _copy_slots(self, group: Group, copies: Sequence[SlotCopy]) -> None:
        if self._storage and copies:
            sources = [copy.source for copy in copies]
            targets = [copy.target for copy in copies]
            for layer in group.layers:
                self._storage.copy_slots(layer, sources, targets)

    def _check_is_new(self, request_id: RequestId) -> None:
        try:
            hash(request_id)
        except TypeError:
            raise InvalidRequestError(f"a request id must be hashable: {request_id!r}") from None
        if request_id in self._live or request_id in self._lifecycle.leaving:
            raise DuplicateRequestError(f"request {request_id!r} is live, or still in a transfer")

    def _check_are_pending(self, grants: Iterable[Grant]) -> None:
        for request, start, stop in grants:
            if not request.history <= start < stop <= request.reserved:
                raise self._misplaced(request, f"has no step pending at {range(start, stop)}")

    def _check_are_next(self, grants: Iterable[Grant]) -> None:
        for request, start, stop in grants:
            if not request.history + request.external == start < stop <= request.reserved:
                raise self._misplaced(request, f"has no {range(start, stop)} next in line")

    def _check_connector_expects(
        self, grants: Collection[Grant], which: Literal["oldest", "newest"]
    ) -> None:
        """Raise unless a step is reported as reserved, since a connector saves what it planned."""
        link = self._lifecycle.link
        if link is None:
            return
        if not link.steps:
            raise InvalidRequestError("no step is reserved")
        planned = link.steps[0 if which == "oldest" else -1].granted
        for request, start, stop in grants:
            if planned.get(request) != range(start, stop):
                raise InvalidRequestError(
                    f"the {which} reserved step does not grant {range(start, stop)} to request "
                    f"{request.id!r}. Report each step whole and in order, even an empty one."
                )

    def _misplaced(self, request: Request, problem: str) -> KVCacheError:
        """Return the error for a grant that does not fit its request, which may have ended."""
        if request.id not in self._live:
            return UnknownRequestError(f"request {request.id!r} is not live")
        return InvalidRequestError(f"request {request.id!r} {problem}")
