"""Operations on a backend's own store. The suite knows an entry only by when it appeared."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from kvconform.driver import events
from kvconform.driver.driver import Driver
from kvconform.ops.base import Measures, Op, no_pending_step
from kvconform.ops.fields import Count
from kvconform.ops.steps import Step


@dataclass(frozen=True)
class Settle(Op):
    """Runs empty steps, until the backend's own connector has no transfer under way."""

    op: Literal["settle"] = "settle"

    def precondition(self, driver: Driver) -> str | None:
        return no_pending_step(driver)

    def apply(self, driver: Driver) -> None:
        while driver.is_transferring:
            Step({}).apply(driver)
        driver.store.settle()


@dataclass(frozen=True)
class NoteEntries(Op):
    """Ends one part of the store's entries, and begins the next. The first note begins part 0."""

    op: Literal["note-entries"] = "note-entries"

    def precondition(self, driver: Driver) -> str | None:
        return None if driver.config.store else "no store is attached"

    def apply(self, driver: Driver) -> Measures:
        driver.store.noted.append(set(driver.store.entries().keys()))
        return {"entries": len(driver.store.noted[-1] - driver.store.noted[0])}


@dataclass(frozen=True)
class Damage(Op):
    """Cuts each entry of this part to half its length, or removes it."""

    op: Literal["cut-entries", "remove-entries"]
    part: Count = 0
    entry: Count | None = None
    """Only this entry of the part, by the order of their names. The count wraps round."""

    def precondition(self, driver: Driver) -> str | None:
        return None if self.part + 1 < len(driver.store.noted) else "no such part has been noted"

    def apply(self, driver: Driver) -> None:
        entries, noted = driver.store.entries(), driver.store.noted
        names = sorted(noted[self.part + 1] - noted[self.part], key=str)
        if names and self.entry is not None:
            names = [names[self.entry % len(names)]]
        for name in names:
            with suppress(KeyError, FileNotFoundError):  # The store has dropped it meanwhile.
                if self.op == "cut-entries":
                    entries[name] = entries[name][: len(entries[name]) // 2]
                else:
                    del entries[name]
        driver.emit(events.Damaged())
