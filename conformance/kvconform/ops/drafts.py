"""Speculative decoding. The order is `append`, `propose`, one step, `accept`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from kvconform.driver import events
from kvconform.driver.driver import Driver
from kvconform.driver.state import Seq
from kvconform.ops.base import RequestOp
from kvconform.ops.fields import Count, Tokens
from kvconform.ops.prompts import ALPHABET
from kvconform.ops.requests import Release
from kvconform.ops.steps import Append, Step
from kvconform.ops.walk import Walk, move
from kvconform.protocol import Capability


@dataclass(frozen=True)
class Propose(RequestOp):
    """Gives a request draft tokens.

    With `parents` they form a tree: each draft follows the one with that index, or none for -1.
    """

    tokens: Tokens
    parents: Sequence[Annotated[int, Field(ge=-1)]] = ()
    op: Literal["propose"] = "propose"

    def needs(self) -> Iterable[Capability]:
        return [Capability.TREE_DRAFTS] if self.parents else []

    def precondition(self, driver: Driver) -> str | None:
        seq, config = driver.live[self.request], driver.config
        most = min(driver.tokens_left(seq), config.max_drafts)
        follows_append = seq.remaining == 1 and seq.position >= seq.prompt_length
        if seq.drafts or not follows_append or not 0 < len(list(self.tokens)) <= most:
            return f"{seq} takes up to `max_drafts` drafts, straight after an append"
        if config.has_state and (config.connector or config.store):
            return "a recurrent model with a connector takes no drafts"
        is_tree = len(self.parents) == len(list(self.tokens)) and all(
            parent < index for index, parent in enumerate(self.parents)
        )
        is_compressed = any(layer.kind == "compressed" for layer in config.layers)
        if self.parents and (is_compressed or not is_tree):
            return "a tree has each draft after its parent, and no compressed layer"
        return super().precondition(driver)

    def apply(self, driver: Driver) -> None:
        seq, drafts = driver.live[self.request], list(self.tokens)
        driver.backend.call("propose", self.request, list(drafts))
        seq.extend(drafts)
        seq.drafts, seq.parents = len(drafts), self.parents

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
        if len(seq.path_to(self.count - 1)) < self.count:
            return f"the first {self.count} drafts of {seq} are not one path"
        return super().precondition(driver)

    def apply(self, driver: Driver) -> None:
        seq = driver.live[self.request]
        driver.backend.call("accept", self.request, self.count)
        seq.keep_drafts(range(self.count))
        driver.draft_model.note_new_tokens(seq)
        driver.emit(events.Accepted(seq))

    @move(8, suits=lambda driver: driver.config.max_drafts)
    @staticmethod
    def draw(walk: Walk) -> None:
        if seq := _propose(walk):
            walk.do(Step({seq.name: seq.remaining}))
            walk.do(Accept(seq.name, walk.random.below(1 + max(0, seq.drafts - seq.remaining))))


@dataclass(frozen=True)
class AcceptPath(RequestOp):
    """Keeps the draft with this index and those that lead to it, and rewinds the rest."""

    draft: Count
    op: Literal["accept-path"] = "accept-path"

    def needs(self) -> Iterable[Capability]:
        return [Capability.TREE_DRAFTS]

    def precondition(self, driver: Driver) -> str | None:
        seq = driver.live[self.request]
        if self.draft >= seq.drafts - seq.remaining:
            return f"{seq} has not computed that draft"
        return super().precondition(driver)

    def apply(self, driver: Driver) -> None:
        seq = driver.live[self.request]
        path = seq.path_to(self.draft)
        copies = driver.backend.call("accept_path", self.request, list(path))
        driver.backend.check_copies("accept_path", copies)
        driver.forward.copy(copies)
        seq.keep_drafts(path)
        driver.draft_model.note_new_tokens(seq)
        driver.emit(events.Accepted(seq))

    @move(8, Capability.TREE_DRAFTS, suits=lambda driver: driver.config.max_drafts)
    @staticmethod
    def draw(walk: Walk) -> None:
        if seq := walk.any_live():
            count = 1 + walk.random.below(walk.driver.config.max_drafts)
            parents = [walk.random.below(1 + index) - 1 for index in range(count)]
            walk.do(Append({seq.name: walk.random.pick(ALPHABET)}))
            if walk.do(Propose(seq.name, walk.prompts.tokens(count), parents)):
                walk.do(Step({seq.name: seq.remaining}))
                if not walk.do(AcceptPath(seq.name, walk.random.below(count))):
                    walk.do(Accept(seq.name, 0))
