"""The suite's own record of a manager and its requests. Checks read it, and never change it."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from kvconform.driver.config import Config, Settings
from kvconform.driver.connector import ScriptedConnector
from kvconform.driver.errors import Violation
from kvconform.driver.fingerprints import Fingerprints, fingerprints, token_keys
from kvconform.driver.rules import Rule, pages_per_block
from kvconform.protocol import (
    Capability,
    Copy,
    Declaration,
    Layout,
    Media,
    Notice,
    Request,
    Scope,
    Usage,
)

Slots = NDArray[np.int64]
Listed = Sequence[Mapping[int, tuple[int, int]]]
"""By group, each fingerprint in the pages that a manager has listed, with its pool and slot."""


@dataclass(frozen=True)
class Prompt:
    """Tokens, with all else that decides whose KV they may share."""

    tokens: Sequence[int]
    scope: Scope
    media: Sequence[Media] = ()


class Seq:
    """One admission of a request. A request that is released and admitted again has a new `Seq`."""

    def __init__(self, request: Request, model: str) -> None:
        self.request = request
        self.name, self.scope, self.media = request.id, request.scope, request.media
        self.tokens = list(request.tokens)
        """The prompt, then what has been generated."""
        self.keys = token_keys(self.tokens, self.media) if self.media else self.tokens
        self.prompt_length = len(self.tokens)
        self.longest = 0 if request.max_tokens is None else len(self.tokens) + request.max_tokens
        """The length that its `max_tokens` lets it reach, or 0 if it has none."""
        self.most_granted = 0
        """The end of its furthest grant. Preemption does not lower this."""
        self.drafts = 0
        """How many of its last tokens may yet be rejected."""
        self.parents: Sequence[int] = ()
        """If the drafts form a tree, the index of the draft that each follows, or -1."""
        self.suspended = False
        self.use_weights(model)
        self.queue()

    def __repr__(self) -> str:
        return self.name

    def use_weights(self, model: str) -> None:
        self.weights = model
        self._fingerprints: Fingerprints = np.empty(0, np.uint64)

    def fork(self, name: str) -> "Seq":
        child = copy(self)
        child.tokens, child._fingerprints = [*self.tokens], self._fingerprints.copy()
        child.keys = [*self.keys] if self.media else child.tokens
        child.name, child.request = name, replace(self.request, id=name, conversation=None)
        return child

    def queue(self, *, unseen: bool = False) -> None:
        """Mark the request as queued: it holds no page, and the manager has yet to look it up."""
        self.start_at(0)
        self.hit: int | None = None
        """How many tokens it reused, from the connector too. `None` while it is queued."""
        self.is_looked_up_unseen = unseen
        """Whether the suite will not learn its local hit: with a store, or after a failed load."""
        self.first_step: int | None = None
        """The step in which it first ran. Until then its slots need not be readable."""
        self.position_when_granted: int | None = None
        """Its position at its latest grant, which lags further if steps are reserved ahead."""
        self.shares_last_block = False
        """Whether it may share its last block, as it has not run since a fork or a skip ahead."""

    def start_at(self, hit: int) -> None:
        self.hit = self.local_hit = hit
        self.length_when_looked_up = len(self.tokens)
        """The length of its prompt, plus what it had generated if it was preempted."""
        self.position = hit
        """How many tokens have their KV."""
        self.reserved = hit
        """How many tokens have been granted or reused."""
        self.last_start = hit
        """Where the last step that has run began, or else the local hit."""

    @property
    def was_granted(self) -> bool:
        return self.position_when_granted is not None

    @property
    def is_readable(self) -> bool:
        """Whether its slots must hold its KV even in a step in which it computes nothing.

        A fork's copy of its last block is made only with the step that needs it.
        """
        awaits_copy = self.shares_last_block and self.reserved > self.position
        return bool(self.first_step and not (self.suspended or awaits_copy))

    @property
    def may_borrow(self) -> bool:
        """Whether its next step may have to copy a block or a state that it shares."""
        return self.shares_last_block or not self.first_step

    @property
    def remaining(self) -> int:
        """How many of its tokens have not been granted yet."""
        return len(self.tokens) - self.reserved

    @property
    def fingerprints(self) -> Fingerprints:
        if len(self._fingerprints) != len(self.keys):
            self._fingerprints = fingerprints(self.weights, self.scope, self.keys)
            first = len(self.keys) - self.drafts
            for draft in range(len(self.parents)):
                keys = [*self.keys[:first], *(self.keys[first + i] for i in self.path_to(draft))]
                self._fingerprints[first + draft] = fingerprints(self.weights, self.scope, keys)[-1]
        return self._fingerprints

    def path_to(self, draft: int) -> list[int]:
        parent = self.parents[draft] if self.parents and draft >= 0 else draft - 1
        return [*self.path_to(parent), draft] if draft >= 0 else []

    def extend(self, tokens: Sequence[int]) -> None:
        end = len(self.tokens)
        self.tokens[end:] = self.keys[end:] = tokens

    def keep_drafts(self, path: Sequence[int] = ()) -> None:
        first = len(self.tokens) - self.drafts
        self.tokens[first:] = self.keys[first:] = [self.tokens[first + draft] for draft in path]
        self._fingerprints = self._fingerprints[:first]
        self.drafts, self.parents = 0, ()
        self.position = self.reserved = min(self.position, len(self.tokens))
        self.most_granted = min(self.most_granted, len(self.tokens))
        self.length_when_looked_up = min(self.length_when_looked_up, len(self.tokens))


Grants = dict[Seq, range]


class PendingStep(NamedTuple):
    granted: Grants
    copies: list[Copy]


class Access(NamedTuple):
    """Some positions of one request in one group, with their slots and their right contents."""

    seq: Seq
    positions: Slots
    slots: Slots
    values: Fingerprints

    def only(self, chosen: NDArray[np.bool_]) -> "Access":
        return Access(self.seq, self.positions[chosen], self.slots[chosen], self.values[chosen])


class State:
    """All that checks may know of one manager, and the observers of its events."""

    def __init__(
        self, config: Config, declared: Declaration, layout: Layout, connector: ScriptedConnector
    ) -> None:
        capabilities = declared.capabilities
        self.config, self.capabilities = config, capabilities
        is_bfloat = Capability.DTYPE in capabilities and config.setting("dtype") == "bfloat16"
        self.weights = f"{config.model} in bfloat16" if is_bfloat else config.model
        """All that its KV depends on, besides the request."""
        self.updates: Counter[int | None] = Counter()
        """How often the weights of each LoRA id have changed, and under `None` the model's."""
        self.tests_connector = declared.connector is not None
        self.has_threads = declared.has_threads
        self.is_transferring = False
        """Whether the backend's own connector may hold pages, or hold up requests."""
        self.layout, self.connector, self.block = layout, connector, config.block
        self.settings = Settings.of(config, capabilities, layout.traits)
        self.rules = [Rule.of_group(config.layers[i] for i in g.layers) for g in layout.groups]
        self.page_widths = [layout.pools[group.pool].slots_per_page for group in layout.groups]
        self.pages_per_block = [pages_per_block(group, self.block) for group in layout.groups]
        by_pool: Counter[int] = Counter()
        for group, pages in zip(layout.groups, self.pages_per_block, strict=True):
            by_pool[group.pool] += pages
        self.room = min(layout.pools[pool].pages // pages for pool, pages in by_pool.items())
        """How many blocks each group can have at once."""
        self.pool_blocks = self.room - layout.traits.spare_pages
        """The length, in blocks, of the longest request that surely fits."""
        # The spec does not say how blocks of several sizes add up.
        is_counted = not (config.books_only or config.has_uneven_groups)
        self.keeps_stats = Capability.STATS in capabilities and is_counted
        self.polls = False
        """Whether `usage` is read after each call."""
        self.asks_for_list = False
        """Whether `cached_pages` is read after each call too, unless a step is pending."""
        self.listed: Listed | None = None
        """What the manager had cached after its last call, if it has said."""
        self.is_ending = False
        """Whether the leak check has begun, in which no hit is left to be judged."""
        self.polled = [Usage(0, 0, pool.pages) for pool in layout.pools]
        self.pending: deque[PendingStep] = deque()
        """The steps that are reserved and have not run."""
        self.step = 0
        self.admitted: list[Seq] = []
        self.live: dict[str, Seq] = {}
        self.leaving: dict[str, Seq] = {}
        """Released requests whose pages a transfer still holds."""
        self.ended_in_step: list[Seq] = []
        """Released requests whose pages a manager may hold until their step has been reported."""
        self.notices: list[Notice] = []
        self.goes_on_after: Callable[[Violation], bool] = lambda violation: False
        """Whether the other checks, and then the case, go on when a check has raised this."""
        self._observers: dict[type, list[Callable[[Any], None]]] = defaultdict(list)

    def weights_of(self, scope: Scope) -> str:
        weights = self.weights
        if scope.lora_id is not None and self.config.lora_prefix:
            weights += f" with {self.config.lora_prefix}"
        versions = self.updates[None], self.updates[scope.lora_id]
        return f"{weights} after updates {versions}" if any(versions) else weights

    def tokens_left(self, seq: Seq) -> int:
        """How many more tokens may be appended to the request."""
        limit: int = self.config.llm_args["max_seq_len"]
        return min(limit, seq.longest or limit) - len(seq.tokens)

    def holders(self) -> list[Seq]:
        return [*self.live.values(), *self.leaving.values()]

    def watch(self, *observers: Callable[[Any], None]) -> None:
        """Register each observer for the events with which its argument `event` is annotated."""
        for observe in observers:
            heard = observe.__annotations__["event"]
            for kind in get_args(heard) or [heard]:
                self._observers[kind].append(observe)

    def emit(self, event: object) -> None:
        for observe in self._observers[type(event)]:
            try:
                observe(event)
            except Violation as violation:
                if not self.goes_on_after(violation):
                    raise
