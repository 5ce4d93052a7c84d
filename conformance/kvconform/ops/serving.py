"""Forks, for parallel samples and beams, and new weights."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from kvconform.driver.driver import Driver
from kvconform.ops.base import Measures, Op, RequestOp
from kvconform.ops.fields import Count, Name
from kvconform.ops.requests import Release
from kvconform.ops.steps import Step
from kvconform.ops.walk import Walk, move
from kvconform.protocol import Capability


@dataclass(frozen=True)
class Fork(RequestOp):
    child: Name
    op: Literal["fork"] = "fork"

    def needs(self) -> Iterable[Capability]:
        return [Capability.FORK]

    def precondition(self, driver: Driver) -> str | None:
        seq = driver.live[self.request]
        if self.child in driver.live or self.child in driver.leaving:
            return f"{self.child!r} is live, or still in a transfer"
        if seq.remaining or seq.drafts or seq.suspended or seq.request.prefill_only:
            return f"{seq} has tokens to compute, is suspended, or may have no more"
        if driver.config.has_draft_model:
            return (
                "a request cannot fork with a draft model, whose last KV depends on the next token"
            )
        return super().precondition(driver)

    def apply(self, driver: Driver) -> None:
        driver.fork(driver.live[self.request], self.child)

    @move(8, Capability.FORK)
    @staticmethod
    def draw(walk: Walk) -> None:
        if seq := walk.any_live():
            if seq.remaining:
                walk.do(Step({seq.name: seq.remaining}))
            for _ in range(1 + walk.random.below(2)):
                walk.do(Fork(seq.name, next(walk.names)))
            if len(walk.driver.live) > 4:
                Release.draw.make(walk)


@dataclass(frozen=True)
class UpdateWeights(Op):
    """The weights of this LoRA id change, or else the model's."""

    lora_id: Count | None = None
    op: Literal["update-weights"] = "update-weights"

    def needs(self) -> Iterable[Capability]:
        yield Capability.WEIGHT_UPDATES
        if self.lora_id is not None:
            yield Capability.LORA

    def precondition(self, driver: Driver) -> str | None:
        is_busy = any(map(driver.transfers.involve, driver.holders()))
        can_overlap = driver.settings.traits.updates_under_transfers
        if (is_busy or driver.is_transferring) and not can_overlap:
            return "a transfer is under way"
        if driver.pending or any(seq.drafts for seq in driver.live.values()):
            return "a step is pending, or a request has drafts"
        return None

    def apply(self, driver: Driver) -> Measures:
        return {"updated": driver.update_weights(self.lora_id)}

    @move(2, Capability.WEIGHT_UPDATES)
    @staticmethod
    def draw(walk: Walk) -> None:
        seq = walk.any_live()
        walk.do(UpdateWeights(seq.scope.lora_id if seq else None))
