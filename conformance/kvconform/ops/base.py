"""An operation is a frozen value. Its fields are its form in a scenario file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pydantic import ConfigDict

from kvconform.driver.driver import Driver
from kvconform.ops.fields import Name
from kvconform.protocol import Capability

Measures = Mapping[str, int] | None
"""What an operation has measured, under the names that its `expect` uses."""


def no_pending_step(driver: Driver) -> str | None:
    """The precondition that every reserved step has run."""
    return "a reserved step has to run first" if driver.pending else None


@dataclass(frozen=True)
class Op:
    __pydantic_config__ = ConfigDict(extra="forbid", strict=True)

    manager: str = field(default="", kw_only=True)

    if TYPE_CHECKING:

        @property
        def op(self) -> str:
            """Its name in a scenario file."""

    def needs(self) -> Iterable[Capability | str]:
        """The capabilities, and the names of the traits, that a backend must declare."""
        return ()

    def requests(self) -> Iterable[str]:
        """The requests that have to be live."""
        return ()

    def precondition(self, driver: Driver) -> str | None:
        """Why the operation cannot be applied, or None. Its requests are known to be live."""
        return None

    def apply(self, driver: Driver) -> Measures:
        raise NotImplementedError


@dataclass(frozen=True)
class RequestOp(Op):
    request: Name

    def requests(self) -> Iterable[str]:
        return [self.request]

    def precondition(self, driver: Driver) -> str | None:
        return no_pending_step(driver)
