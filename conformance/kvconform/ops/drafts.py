"""Speculative decoding. The order is `append`, `propose`, one step, `accept`."""

from dataclasses import dataclass
from typing import Literal

from kvconform.driver import events
from kvconform.driver.driver import Driver
from kvconform.driver.state import Seq
from kvconform.ops.base import RequestOp
from kvconform.ops.fields import Count, Tokens
from kvconform.ops.prompts import ALPHABET
from kvconform.ops.requests import Release
from kvconform.ops.steps import Append, Step
from kvconform.ops.walk import Walk, move


@dataclass(frozen=True)
class Propose(RequestOp):
    tokens: Tokens
    op: Literal["propose"] = "propose"

    def precondition(self, driver: Driver) -> str | None:
        seq, config = driver.live[self.request], driver.config
        most = min(config.llm_args["max_seq_len"] - len(seq.tokens), config.max_drafts)
        follows_append = seq.remaining == 1 and seq.position >= seq.prompt_length
        if seq.drafts or not follows_append or not 0 < len(list(self.tokens)) <= most:
            return f"{seq} takes up to `max_drafts` drafts, straight after an append"
        return super().precondition(driver)

    def apply(self, driver: Driver) -> None:
        seq, drafts = driver.live[self.request], list(self.tokens)
        driver.backend.call("propose", self.request, list(drafts))
        seq.extend(drafts)
        seq.drafts = len(drafts)

    @move(4, suits=lambda driver: driver.config.max_drafts)
    @staticmethod
    def draw_with_any_budget(walk: Walk) -> None:
        """The step may have room for only some of the drafts, and the request may end after it."""
        if seq := _propose(walk):
            if count := walk.random.below(1 + seq.remaining):
                walk.do(Step({seq.name: count}))
            if walk.random.chance(0.5) or not walk.do(Accept(seq.name, walk.random.below(2))):
                walk.do(Release(seq.name, walk.random.pick(["abort", "finish", "preempt"])))


def _propose(walk: Walk) -> Seq | None:
    if seq := walk.any_live():
        count = 1 + walk.random.below(walk.driver.config.max_drafts)
        walk.do(Append({seq.name: walk.random.pick(ALPHABET)}))
        return seq if walk.do(Propose(seq.name, walk.prompts.tokens(count))) else None
    return None


@dataclass(frozen=True)
class Accept(RequestOp):
    """Keeps this many of the drafts, and rewinds the rest."""

    count: Count
    op: Literal["accept"] = "accept"

    def precondition(self, driver: Driver) -> str | None:
        seq = driver.live[self.request]
        if not seq.drafts or self.count > max(0, seq.drafts - seq.remaining):
            return f"{seq} has not computed that many drafts"
        return super().precondition(driver)

    def apply(self, driver: Driver) -> None:
        driver.backend.call("accept", self.request, self.count)
        driver.live[self.request].keep_drafts(self.count)
        driver.emit(events.Accepted(driver.live[self.request]))

    @move(8, suits=lambda driver: driver.config.max_drafts)
    @staticmethod
    def draw(walk: Walk) -> None:
        if seq := _propose(walk):
            walk.do(Step({seq.name: seq.remaining}))
            walk.do(Accept(seq.name, walk.random.below(1 + max(0, seq.drafts - seq.remaining))))
