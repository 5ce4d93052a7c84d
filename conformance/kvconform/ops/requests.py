"""A request's life: admission, prefill, decode, suspension and release."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field

from kvconform import protocol
from kvconform.driver import events
from kvconform.driver.driver import Driver
from kvconform.driver.state import Prompt
from kvconform.ops.base import Measures, Op, RequestOp
from kvconform.ops.cache import Lookup, Probe
from kvconform.ops.fields import (
    Count,
    Name,
    Positive,
    Priority,
    RetentionRange,
    Tokens,
    expectation,
)
from kvconform.ops.steps import Append, Reserve, Run, Step, advance, draw_wanted
from kvconform.ops.walk import Walk, move
from kvconform.protocol import Capability, Reason, Request
from kvconform.protocol.messages import DEFAULT_PRIORITY

RELEASES: dict[str, Reason] = {"finish": "finished", "abort": "aborted", "preempt": "preempted"}
_MOST_LIVE = 5


@dataclass(frozen=True)
class Admit(Lookup):
    request: Name
    conversation: Name | None = None
    prefill_only: bool = False
    external: Annotated[Count, Field(description="How many leading tokens the connector has.")] = 0
    load: Literal["synchronous", "asynchronous", "failing"] = "synchronous"
    priority: Priority = DEFAULT_PRIORITY
    max_tokens: Positive | None = None
    retention: Sequence[RetentionRange] = ()
    expect: Annotated[Any, expectation("reused")] = None
    op: Literal["admit"] = "admit"

    def needs(self) -> Iterable[Capability | str]:
        yield from super().needs()
        if self.load == "failing":
            yield "recovers_sync_loads"
        if self.max_tokens:
            yield Capability.MAX_TOKENS
        if self.retention:
            yield Capability.RETENTION_RANGES

    def precondition(self, driver: Driver) -> str | None:
        if self.request in driver.live or self.request in driver.leaving:
            return f"{self.request!r} is live, or still in a transfer"
        if self.retention and not _are_in_order(self.retention, len(list(self.tokens))):
            return "retention ranges lie within the prompt, in order, and the reply's at its end"
        return "a prompt needs a token" if next(iter(self.tokens), None) is None else None

    def apply(self, driver: Driver) -> None:
        driver.connector.offers[self.request] = self.external
        driver.connector.next_load[self.request] = self.load
        request = Request(
            self.request,
            list(self.tokens),
            self.scope,
            self.media,
            self.conversation,
            self.prefill_only,
            self.priority,
            self.max_tokens,
            self.retention,
        )
        driver.admit(request)

    @move(10)
    @staticmethod
    def draw(walk: Walk) -> None:
        _release_if_crowded(walk)
        chats = [None, "chat", "chat", "other"] if walk.driver.settings.max_turns else [None]
        chat = walk.random.pick(chats)
        _admit(walk, walk.prompts.draw(walk.last_turns.get(chat)), chat)

    @move(1)
    @staticmethod
    def draw_sharers(walk: Walk) -> None:
        prompt = walk.prompts.draw()
        for _ in range(3):
            ending = walk.prompts.tokens(walk.random.below(2))
            _admit(walk, replace(prompt, tokens=[*prompt.tokens, *ending]))

    @move(8, Capability.MAX_TOKENS)
    @staticmethod
    def draw_with_max_tokens(walk: Walk) -> None:
        _release_if_crowded(walk)
        prompt, limit = walk.prompts.draw(), 1 + walk.random.below(3 * walk.driver.block)
        walk.do(Admit(**vars(prompt), request=next(walk.names), max_tokens=limit))

    @move(10, Capability.RETENTION_RANGES)
    @staticmethod
    def draw_with_retention(walk: Walk) -> None:
        _release_if_crowded(walk)
        prompt, random = walk.prompts.draw(), walk.random
        length = len(prompt.tokens)
        bounds = sorted({0, random.below(length), random.below(length), length})
        ranges = [
            protocol.RetentionRange(*span, random.pick([0, 30, 90]), random.pick([None, 1, 10]))
            for span in zip(bounds, [*bounds[1:], None], strict=True)
            if random.chance(0.7)
        ]
        walk.do(Admit(**vars(prompt), request=next(walk.names), retention=ranges))

    @move(6, Capability.DISAGGREGATED, suits=lambda driver: driver.config.connector)
    @staticmethod
    def draw_from_a_prefill_server(walk: Walk) -> None:
        _release_if_crowded(walk)
        prompt, name = walk.prompts.draw(), next(walk.names)
        external = len(prompt.tokens) - 1
        walk.do(Admit(**vars(prompt), request=name, external=external, load="asynchronous"))
        walk.do(Step({name: 1}))


def _release_if_crowded(walk: Walk) -> None:
    if len(walk.driver.live) >= _MOST_LIVE:
        Release.draw.make(walk)


def _are_in_order(ranges: Sequence[protocol.RetentionRange], prompt_length: int) -> bool:
    end = 0
    for item in ranges:
        if item.start < end or (item.stop is None and item.start != prompt_length):
            return False
        if item.stop is not None and item.stop > prompt_length:
            return False
        end = item.stop or prompt_length + 1
    return True


def _admit(walk: Walk, prompt: Prompt, chat: str | None = None, name: str = "") -> None:
    driver, random, name = walk.driver, walk.random, name or next(walk.names)
    details: dict[str, Any] = vars(prompt) | {"request": name, "conversation": chat}
    if Capability.PROBE in driver.capabilities and random.chance(0.25):
        walk.do(Probe(prompt.tokens[:-1], scope=prompt.scope, media=prompt.media))
    if driver.config.connector and random.chance(0.5):
        fails = ["failing"] if driver.settings.traits.recovers_sync_loads else []
        blocks = random.below(1 + (len(prompt.tokens) - 1) // driver.block)
        details["external"] = blocks * driver.block
        details["load"] = random.pick(["synchronous", "asynchronous", "asynchronous", *fails])
    if Capability.PRIORITIES in driver.capabilities and random.chance(0.15):
        details["priority"] = random.pick([0, 100])
    details["prefill_only"] = Capability.PREFILL_ONLY in driver.capabilities and random.chance(0.1)
    walk.do(Admit(**details))
    if chat and name in driver.live:
        walk.last_turns[chat] = driver.live[name]


@dataclass(frozen=True)
class Prefill(RequestOp):
    """Computes `count` of a request's tokens, by default all.

    The expectation `blocks` is the number of pages that the request reads in its first group.
    """

    count: Positive | None = None
    expect: Annotated[Any, expectation("blocks")] = None
    op: Literal["prefill"] = "prefill"

    def apply(self, driver: Driver) -> Measures:
        for step in advance(driver, [driver.live[self.request]], self.count):
            step.apply(driver)
        return {"blocks": len(set(driver.pages(driver.live[self.request])))}

    @move(6)
    @staticmethod
    def draw(walk: Walk) -> None:
        """Serve a whole request, so that a short walk has a full cache and long conversations."""
        Admit.draw.make(walk)
        _serve_newest(walk)

    @move(9, Capability.REUSE)
    @staticmethod
    def draw_turn(walk: Walk) -> None:
        """Serve a turn of one conversation: a new prompt, or one that continues an earlier one."""
        driver, random = walk.driver, walk.random
        _release_if_crowded(walk)
        earlier = [seq.request.tokens for seq in driver.admitted[-6:] if not seq.media]
        stem = list(random.pick(earlier)) if earlier and random.chance(0.7) else []
        if random.chance(0.3):
            del stem[random.below(len(stem) + 1) :]
        ending = walk.prompts.tokens(1 + random.below(2 * driver.block))
        tokens = (stem + ending)[: driver.room * driver.block // 2 + 1]
        chat = "chat" if driver.settings.max_turns else None
        walk.do(Admit(tokens, next(walk.names), conversation=chat))
        _serve_newest(walk)


def _serve_newest(walk: Walk) -> None:
    for seq in walk.driver.admitted[-1:]:
        while seq.remaining and walk.driver.live.get(seq.name) is seq:
            position = seq.position
            walk.do(Step({seq.name: seq.remaining}))
            if seq.position <= position and not walk.driver.store.waits:
                return
        walk.do(Release(seq.name, "finish"))


@dataclass(frozen=True)
class Decode(RequestOp):
    """Appends these generated tokens to a request, and runs a step for each."""

    tokens: Tokens
    expect: Annotated[Any, expectation("blocks")] = None
    op: Literal["decode"] = "decode"

    def precondition(self, driver: Driver) -> str | None:
        room = driver.tokens_left(driver.live[self.request])
        if len(list(self.tokens)) > room:
            return f"{self.request!r} may have no more than {room} further tokens"
        return super().precondition(driver) or Append({self.request: 0}).precondition(driver)

    def apply(self, driver: Driver) -> Measures:
        for token in self.tokens:
            Append({self.request: token}).apply(driver)
            for step in advance(driver, [driver.live[self.request]]):
                step.apply(driver)
        return Prefill(self.request).apply(driver)


@dataclass(frozen=True)
class Release(RequestOp):
    """Ends a request. With `save`, the connector asks for its pages to be kept."""

    op: Literal["finish", "abort", "preempt"]
    save: bool = False

    def precondition(self, driver: Driver) -> str | None:
        seq = driver.live[self.request]
        is_elsewhere = seq.suspended or (not seq.first_step and seq.position)
        is_landing = (
            driver.connector.is_busy_with(seq.name) and seq.name not in driver.connector.loads
        )
        if self.save and (is_elsewhere or is_landing or driver.pending or seq.drafts):
            return f"{seq} has nothing settled on the device to save"
        if len(driver.pending) > 1 or (seq.was_granted and not seq.first_step):
            return super().precondition(driver)
        return None

    def apply(self, driver: Driver) -> None:
        if self.save:
            driver.connector.saving.add(self.request)
        driver.release(driver.live[self.request], RELEASES[self.op])

    @move(7)
    @staticmethod
    def draw(walk: Walk) -> None:
        if seq := walk.any_live():
            aborts = seq.remaining > 1 or walk.random.chance(0.2)
            release = Release(seq.name, "abort" if aborts else "finish")
            saves = walk.driver.config.connector and walk.random.chance(0.4) and seq.first_step
            if not (saves and walk.do(replace(release, save=True))):
                walk.do(release)

    @move(2)
    @staticmethod
    def draw_preemption(walk: Walk) -> None:
        if (seq := walk.any_live()) and walk.do(Release(seq.name, "preempt")):
            prompt = Prompt(list(seq.tokens), seq.scope, seq.media)
            _admit(walk, prompt, seq.request.conversation, seq.name)

    @move(2, Capability.RUN_AHEAD)
    @staticmethod
    def draw_between_steps_reserved_ahead(walk: Walk) -> None:
        # What a step that was reserved on top of a failed load should do, the spec leaves open.
        if "failing" not in map(walk.driver.connector.next_load.get, walk.driver.live):
            for _ in range(2):
                walk.do(Reserve(draw_wanted(walk)))
            walk.do(Run())
            if walk.random.chance(0.5):
                Release.draw.make(walk)
            walk.do(Run())


@dataclass(frozen=True)
class Suspend(RequestOp):
    op: Literal["suspend"] = "suspend"

    def needs(self) -> Iterable[Capability]:
        return [Capability.SUSPEND]

    def precondition(self, driver: Driver) -> str | None:
        seq = driver.live[self.request]
        if seq.drafts or not seq.first_step:
            return f"{seq} has drafts to settle, or has not begun to run"
        return super().precondition(driver)

    def apply(self, driver: Driver) -> None:
        driver.backend.call("suspend", self.request)
        driver.note_suspension(driver.live[self.request])

    @move(3, Capability.SUSPEND, suits=lambda driver: driver.config.has_tiers)
    @staticmethod
    def draw(walk: Walk) -> None:
        if seq := walk.any_live():
            walk.do(Suspend(seq.name))


@dataclass(frozen=True)
class Reset(Op):
    """Empties the cache, once every request has ended."""

    op: Literal["reset"] = "reset"

    def needs(self) -> Iterable[Capability]:
        return [Capability.RESET]

    def precondition(self, driver: Driver) -> str | None:
        is_busy = driver.pending or driver.holders() or driver.is_transferring
        return "requests still hold pages" if is_busy else None

    def apply(self, driver: Driver) -> None:
        driver.backend.call("reset")
        driver.emit(events.Emptied())

    @move(1, Capability.RESET)
    @staticmethod
    def draw(walk: Walk) -> None:
        if walk.random.chance(0.3):
            for name in list(walk.driver.live):
                walk.do(Release(name, "abort"))
            walk.do(Reset())
