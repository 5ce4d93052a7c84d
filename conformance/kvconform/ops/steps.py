"""Sampling tokens, and the steps that compute them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from kvconform.driver import events
from kvconform.driver.driver import MOST_IDLE_STEPS, Driver
from kvconform.driver.errors import NoRoom
from kvconform.driver.state import Seq
from kvconform.ops.base import Op, no_pending_step
from kvconform.ops.fields import Name, Positive, Token
from kvconform.ops.prompts import ALPHABET
from kvconform.ops.walk import Walk, move
from kvconform.protocol import Capability


@dataclass(frozen=True)
class Append(Op):
    """Gives each request a generated token, which has no KV yet."""

    sampled: Annotated[Mapping[Name, Token], Field(min_length=1)]
    op: Literal["append"] = "append"

    def requests(self) -> Iterable[str]:
        return self.sampled

    def precondition(self, driver: Driver) -> str | None:
        for seq in (driver.live[name] for name in self.sampled):
            if seq.remaining or seq.drafts:
                return f"{seq.name!r} has not finished its prompt, or its last token"
            if seq.request.prefill_only or driver.tokens_left(seq) < 1:
                return f"{seq.name!r} may have no more tokens"
        return None

    def apply(self, driver: Driver) -> None:
        driver.backend.call("append", dict(self.sampled))
        for name, token in self.sampled.items():
            driver.live[name].extend([token])
            driver.draft_model.note_new_tokens(driver.live[name])


@dataclass(frozen=True)
class Batch(Op):
    """Asks for tokens for several requests. One that is not live, or has none left, is left out."""

    wanted: Mapping[Name, Positive]

    def precondition(self, driver: Driver) -> str | None:
        return no_pending_step(driver)


def draw_wanted(walk: Walk) -> dict[str, int]:
    """Some live requests, with a new token for those that have none left to compute."""
    seqs, block = walk.random.some(list(walk.driver.live.values())), walk.driver.block
    unfinished = [s for s in seqs if not (s.request.prefill_only or len(s.tokens) == s.longest)]
    if done := [seq for seq in unfinished if not seq.remaining]:
        walk.do(Append({seq.name: walk.random.pick(ALPHABET) for seq in done}))
    chunks = [1, max(1, block - 1), block, block + 1, 2 * block, 64 * block, 64 * block]
    return {seq.name: walk.random.pick(chunks) for seq in seqs if seq.remaining}


@dataclass(frozen=True)
class Step(Batch):
    """Reserves, runs and reports one step."""

    op: Literal["step"] = "step"

    def apply(self, driver: Driver) -> None:
        driver.reserve(self.wanted)
        driver.run()

    @move(22)
    @staticmethod
    def draw(walk: Walk) -> None:
        walk.do(Step(draw_wanted(walk)))


@dataclass(frozen=True)
class Revert(Batch):
    """Reserves one step, and gives it back."""

    op: Literal["revert"] = "revert"

    def needs(self) -> Iterable[Capability]:
        return [Capability.REVERT]

    def apply(self, driver: Driver) -> None:
        driver.reserve(self.wanted)
        granted, copies = driver.pending.pop()
        driver.forward.copy([copy for copy in copies if copy.after is None])
        driver.emit(events.Stepped())
        driver.backend.call("revert", {seq.name: span for seq, span in granted.items()})
        for seq, span in granted.items():
            seq.reserved = span.start
        driver.emit(events.Reverted(granted))
        driver.usage()
        driver.count(granted)

    @move(2, Capability.REVERT)
    @staticmethod
    def draw(walk: Walk) -> None:
        walk.do(Revert(draw_wanted(walk)))


@dataclass(frozen=True)
class Reserve(Batch):
    """Reserves a step, and leaves it for a `run`."""

    op: Literal["reserve"] = "reserve"

    def needs(self) -> Iterable[Capability]:
        return [Capability.RUN_AHEAD]

    def precondition(self, driver: Driver) -> str | None:
        has_drafts = any(seq.drafts for seq in driver.live.values())
        return super().precondition(driver) if has_drafts or len(driver.pending) > 1 else None

    def apply(self, driver: Driver) -> None:
        driver.reserve(self.wanted)


@dataclass(frozen=True)
class Run(Op):
    """Runs the oldest step that is reserved."""

    op: Literal["run"] = "run"

    def precondition(self, driver: Driver) -> str | None:
        return None if driver.pending else "no step is reserved"

    def apply(self, driver: Driver) -> None:
        driver.run()


def advance(
    driver: Driver, seqs: Sequence[Seq], count: int | None = None, chunk: int | None = None
) -> Iterator[Step]:
    """The steps that compute `count` more tokens of each request, or all, `chunk` at a time."""

    def progress() -> int:
        return sum(seq.position for seq in driver.live.values())

    origins = {seq: seq.position for seq in seqs if seq.was_granted}
    furthest, stalls = progress(), 0
    while stalls <= MOST_IDLE_STEPS:
        wanted = {}
        for seq in seqs:
            origin = origins.setdefault(seq, seq.hit or 0) if seq.was_granted else seq.reserved
            left = min(seq.remaining, origin + count - seq.reserved if count else seq.remaining)
            if left > 0:
                wanted[seq.name] = min(left, chunk or left)
        if not wanted:
            return
        yield Step(wanted)
        # A manager that preempts may grant the same positions for ever.
        reached = progress()
        if reached > furthest:
            furthest, stalls = reached, 0
        elif not driver.store.waits:
            stalls += 1
    raise NoRoom(f"no room for {', '.join(map(str, seqs))}: the pool is too small")
