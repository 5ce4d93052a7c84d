"""Makes every call on a manager, and checks whatever the call raises or returns."""

from bdb import BdbQuit
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError

from kvconform import protocol
from kvconform.driver import validation
from kvconform.driver.config import Subject
from kvconform.driver.errors import NoVerdict, Unsupported, Violation
from kvconform.driver.forms import first_problem
from kvconform.driver.raising import raised
from kvconform.driver.state import Slots
from kvconform.driver.validation import brief, malformed
from kvconform.protocol.messages import target_pool_of

T = TypeVar("T")

QUERIES = {
    "layout",
    "slots",
    "usage",
    "cached_pages",
    "read",
    "read_tier",
    "write",
    "probe",
    "take_stats",
    "request_stats",
    "take_events",
    "is_transferring",
    "store_entries",
}
"""The methods whose calls change nothing about which pages are held or cached."""


def guarded(name: str, function: Callable[..., T], *arguments: object) -> T:
    """Call the backend's code, and turn its exceptions into the ways in which a case ends."""
    try:
        return function(*arguments)
    except (Violation, KeyboardInterrupt):
        raise
    except BdbQuit:
        raise KeyboardInterrupt from None
    except protocol.DeviceError as error:
        raise NoVerdict(str(error)) from error
    except BaseException as error:
        if name == "create" and isinstance(error, protocol.UnsupportedSetupError):
            raise Unsupported(f"needs a setup that the backend does not take: {error}") from None
        call = f"{name}({', '.join(map(brief, arguments))})"
        raise raised(name, error, call=call) from error


def validated(call: str, answer: object) -> Any:
    try:
        return validation.ANSWERS[call].validator.validate_python(answer)
    except ValidationError as error:
        raise malformed(call, *first_problem(error)) from None


class Backend:
    def __init__(self, subject: Subject, setup: protocol.Setup) -> None:
        validation.require_arguments(subject.implementation.create, protocol.Implementation.create)
        self._manager = guarded("create", subject.implementation.create, setup)
        validation.require_methods(self._manager, subject.declaration)
        self.changes = 0
        """How many calls may have changed the manager."""
        layout: protocol.Layout = self.call("layout")
        traits = replace(layout.traits, **subject.traits)
        if any(layer.is_draft for layer in setup.layers):  # See DRAFT-6.
            traits = replace(traits, recomputed_blocks=max(1, traits.recomputed_blocks))
        self.layout = replace(layout, traits=traits)
        validation.check_layout(self.layout, setup)
        self.slot_counts = [(p.pages + p.reserved) * p.slots_per_page for p in self.layout.pools]

    def call(self, method: str, *arguments: object) -> Any:
        if method not in QUERIES:
            self.changes += 1
        answer = guarded(method, getattr(self._manager, method), *arguments)
        if method not in validation.ANSWERS:
            return answer
        return guarded(method, lambda *_: validated(method, answer), *arguments)

    def require(self, interface: type, who: str) -> None:
        validation.require_interface(self._manager, interface, who)

    def reserve(self, wanted: dict[str, int]) -> protocol.Reservation:
        answer: protocol.Reservation = self.call("reserve", wanted)
        self.check_copies("reserve", answer.copies)
        for copy in answer.copies:
            if copy.after is not None and copy.after not in answer.granted:
                raise malformed("reserve", "a copy that comes after a request of its step", copy)
        return answer

    def check_copies(self, call: str, copies: Sequence[protocol.Copy]) -> None:
        for copy in copies:
            for pool, first in (copy.pool, copy.source or 0), (target_pool_of(copy), copy.target):
                if pool >= len(self.slot_counts) or first + copy.count > self.slot_counts[pool]:
                    raise malformed(call, "copies that lie within their pools", copy)

    def slots(self, request: str, group: int, span: range) -> Slots:
        """The slot of each position. NumPy validates this answer, as pydantic would be too slow."""
        answer = self.call("slots", request, group, span.start, span.stop)
        slots = guarded("slots", np.asarray, answer)
        if (
            slots.ndim != 1
            or len(slots) > len(span)
            or (slots.size and slots.dtype.kind not in "iu")
        ):
            raise malformed("slots", f"{len(span)} integers", answer)
        slots = slots.astype(np.int64)
        limit = self.slot_counts[self.layout.groups[group].pool]
        # Seen as unsigned, a negative slot is too large as well.
        unsigned = slots.view(np.uint64)
        if len(slots) < len(span) or unsigned.item(unsigned.argmax()) >= limit:
            first = int(np.append(unsigned >= limit, True).argmax())
            raise Violation(
                "PAGE-1",
                f"{request} has no slot for a position that it needs",
                request=request,
                position=f"{span[first]} (group {group})",
                expected=f"a slot in [0, {limit})",
                found=slots[first] if first < len(slots) else "the table ends before it",
            )
        return slots

    def usage(self) -> Sequence[protocol.Usage]:
        usages: Sequence[protocol.Usage] = self.call("usage")
        if len(usages) != len(self.layout.pools):
            raise malformed("usage", "one Usage for each pool", usages)
        return usages
