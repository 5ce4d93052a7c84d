"""The moments of asynchronous transfers. The manager hears of an end in a later step."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from kvconform.driver import events
from kvconform.driver.driver import Driver
from kvconform.ops.base import Op
from kvconform.ops.fields import Name
from kvconform.ops.walk import Walk, move


@dataclass(frozen=True)
class Transfer(Op):
    request: Name
    op: Literal["load-writes", "load-ends", "load-fails", "save-reads", "save-ends"]

    def needs(self) -> Iterable[str]:
        return ["recovers_async_loads"] * (self.op == "load-fails")

    def precondition(self, driver: Driver) -> str | None:
        under_way = driver.connector.loads if self.op.startswith("load") else driver.connector.saves
        return None if self.request in under_way else f"{self.request!r} has no such transfer"

    def apply(self, driver: Driver) -> None:
        name, connector = self.request, driver.connector
        seq = driver.live.get(name) or driver.leaving[name]
        match self.op:
            case "load-writes":
                driver.transfers.land(seq, again=True)
            case "load-ends":
                driver.transfers.land(seq, again=False)
                connector.loaded.add(name)
                driver.emit(events.LoadEnded(seq, connector.loads.pop(name)))
            case "load-fails":
                driver.transfers.fail(seq, connector.loads[name])
                driver.emit(events.LoadEnded(seq, connector.loads.pop(name)))
            case "save-reads":
                driver.transfers.read_for_save(seq)
            case "save-ends":
                driver.transfers.read_for_save(seq)
                del connector.saves[name]
                connector.saved.add(name)

    @move(10, suits=lambda driver: driver.config.connector)
    @staticmethod
    def draw(walk: Walk) -> None:
        script = walk.driver.connector
        fails = ["load-fails"] if walk.driver.settings.traits.recovers_async_loads else []
        moments: list[tuple[str, Any]] = [
            *((name, op) for name in script.loads for op in ("load-writes", "load-ends", *fails)),
            *((name, op) for name in script.saves for op in ("save-reads", "save-ends")),
        ]
        if moments:
            walk.do(Transfer(*walk.random.pick(moments)))
