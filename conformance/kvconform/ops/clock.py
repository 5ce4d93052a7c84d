"""The passing of time."""

from dataclasses import dataclass
from typing import Literal

from kvconform.driver.driver import Driver
from kvconform.ops.base import Op, no_pending_step
from kvconform.ops.fields import Positive
from kvconform.ops.walk import Walk, move
from kvconform.protocol import Capability


@dataclass(frozen=True)
class Wait(Op):
    """Sets the suite's clock forward. A manager that has no clock is not told."""

    seconds: Positive
    op: Literal["wait"] = "wait"

    def precondition(self, driver: Driver) -> str | None:
        return no_pending_step(driver)

    def apply(self, driver: Driver) -> None:
        driver.set_time(driver.connector.now + self.seconds)

    @move(8, Capability.CLOCK, suits=lambda driver: driver.config.transfer_timeout)
    @staticmethod
    def draw(walk: Walk) -> None:
        timeout = walk.driver.config.transfer_timeout or 1
        walk.do(Wait(walk.random.pick([1, max(1, timeout // 2), timeout, timeout + 1])))

    @move(4, Capability.RETENTION_RANGES, suits=lambda driver: not driver.config.transfer_timeout)
    @staticmethod
    def draw_for_priorities(walk: Walk) -> None:
        walk.do(Wait(walk.random.pick([1, 10])))
