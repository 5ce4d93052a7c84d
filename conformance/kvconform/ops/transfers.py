"""The moments of asynchronous transfers. The manager hears of an end in a later step."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from kvconform.driver import events
from kvconform.driver.driver import Driver
from kvconform.ops.base import Op
from kvconform.ops.fields import Count, Name
from kvconform.ops.walk import Walk, move


@dataclass(frozen=True)
class Transfer(Op):
    """Advances or ends a request's transfer in the scripted connector.

    With `rank`, the transfer ends on that rank alone, and a later operation ends it on the others.
    """

    request: Name
    op: Literal["load-writes", "load-ends", "load-fails", "save-reads", "save-ends"]
    rank: Count | None = None

    def needs(self) -> Iterable[str]:
        return ["recovers_async_loads"] if self.op == "load-fails" else []

    def precondition(self, driver: Driver) -> str | None:
        connector, ranks = driver.connector, driver.config.replicas
        transfer = self.op.partition("-")[0]
        if self.request not in (connector.loads if transfer == "load" else connector.saves):
            return f"{self.request!r} has no such transfer"
        is_first = ranks > 1 and (transfer, self.request) not in connector.ended_on
        if self.rank is not None and not (is_first and self.rank < ranks):
            return "only one of the `replicas` can end a transfer ahead of the other"
        return None

    def apply(self, driver: Driver) -> None:
        name, connector = self.request, driver.connector
        seq = driver.live.get(name) or driver.leaving[name]
        transfer, _, moment = self.op.partition("-")
        if transfer == "save":
            driver.transfers.read_for_save(seq)
        elif moment == "fails":
            driver.transfers.fail(seq, connector.loads[name], self.rank)
        elif self.rank is None:  # The data is whole only once every rank has written its share.
            driver.transfers.land(seq, again=moment == "writes")
        if moment in ("ends", "fails"):
            connector.end(transfer, name, self.rank)
            if self.rank is None and transfer == "save":
                del connector.saves[name]
            elif self.rank is None:
                driver.emit(events.LoadEnded(seq, connector.loads.pop(name)))

    @move(10, suits=lambda driver: driver.config.connector)
    @staticmethod
    def draw(walk: Walk) -> None:
        if moments := _moments(walk.driver):
            walk.do(Transfer(*walk.random.pick(moments)))

    @move(10, suits=lambda driver: driver.config.replicas > 1)
    @staticmethod
    def draw_for_one_rank(walk: Walk) -> None:
        if moments := _moments(walk.driver):
            rank = walk.random.below(walk.driver.config.replicas)
            walk.do(Transfer(*walk.random.pick(moments), rank))


def _moments(driver: Driver) -> list[tuple[str, Any]]:
    script = driver.connector
    fails = ["load-fails"] if driver.settings.traits.recovers_async_loads else []
    return [
        *((name, op) for name in script.loads for op in ("load-writes", "load-ends", *fails)),
        *((name, op) for name in script.saves for op in ("save-reads", "save-ends")),
    ]
