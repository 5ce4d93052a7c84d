"""Faults and the valid managers that they break. Each is an `Implementation`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from kvconform import protocol
from kvconform.adapters.kvref import Manager, kvconform_implementation, ranks
from kvconform.protocol import Capability, Declaration, Parsed, Setup

Broken = TypeVar("Broken", bound=Callable[[Setup], protocol.Manager])
Parse = Callable[[dict[str, Any]], Parsed]


@dataclass(frozen=True)
class Variant:
    """A valid manager. Most are kvref, changed in a way that the spec allows."""

    id: str
    manager: Callable[[Setup], protocol.Manager]
    lacks: frozenset[Capability] = frozenset()
    """The capabilities of kvref that the variant does not declare."""
    parse: Parse = kvconform_implementation.parse
    memory: str = "listed"
    connector: str | None = None

    def declare(self, options: Mapping[str, str]) -> Declaration:
        if options and options != {"memory": self.memory}:
            raise ValueError(f"{self.id} takes no option but memory={self.memory}")
        sound = kvconform_implementation.declare({"memory": self.memory})
        capabilities = set(sound.capabilities) - self.lacks
        return replace(
            sound, name=f"kvref:{self.id}", capabilities=capabilities, connector=self.connector
        )

    def create(self, setup: Setup) -> protocol.Manager:
        manager: protocol.Manager = ranks.create(
            self.manager, replace(setup, options={"memory": self.memory})
        )
        return manager


PLAIN = Variant("unbroken", Manager)
WITH_TENSORS = Variant("unbroken-with-tensors", Manager, memory="tensors")


@dataclass(frozen=True)
class Fault:
    id: str
    description: str
    source: str | None
    """The public bug report that the fault restates, if any."""
    clause: str
    case: str
    """The id of one case in which the fault is found to break `clause`."""
    manager: Callable[[Setup], protocol.Manager]
    base: Variant
    """The valid manager that this one would be without the fault."""
    parse: Parse = kvconform_implementation.parse

    def declare(self, options: Mapping[str, str]) -> Declaration:
        return replace(self.base, id=self.id).declare(options)

    def create(self, setup: Setup) -> protocol.Manager:
        return replace(self.base, manager=self.manager).create(setup)


FAULTS: dict[str, Fault] = {}


def add_fault(new: Fault) -> None:
    if new.id in FAULTS:
        raise ValueError(f"two faults are called {new.id!r}")
    FAULTS[new.id] = new


def fault(
    name: str, clause: str, case: str, source: str | None = None, base: Variant = PLAIN
) -> Callable[[Broken], Broken]:
    """Register a manager as a fault. Its docstring is the description."""

    def register(manager: Broken) -> Broken:
        add_fault(Fault(name, manager.__doc__ or "", source, clause, case, manager, base))
        return manager

    return register
