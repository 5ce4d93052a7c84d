"""The only door to the implementation. Whatever a call raises or returns is checked here."""

import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvconform import protocol
from kvconform.engine.errors import NoVerdict, Violation
from kvconform.engine.forms import brief, is_count, is_list_of, require_form
from kvconform.engine.vetting import check_layout, require_arguments, require_methods
from kvconform.protocol import Admission, Capability, Layout, Reservation, Usage

T = TypeVar("T")


def guarded(name: str, function: Callable[..., T], *arguments: object) -> T:
    try:
        return function(*arguments)
    except (Violation, KeyboardInterrupt):
        raise  # A violation comes from the suite's connector, called back by the backend.
    except protocol.DeviceError as error:
        raise NoVerdict(str(error)) from error
    except BaseException as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise Violation(
            "CALL-1",
            f"{name} raised {type(error).__name__}: {error}",
            call=f"{name}({', '.join(map(brief, arguments))})",
            where=f"{frame.filename}:{frame.lineno} in {frame.name}",
        ) from error


class Backend:
    def __init__(
        self,
        implementation: protocol.Implementation,
        capabilities: Collection[Capability],
        setup: protocol.Setup,
    ) -> None:
        require_arguments(implementation.create, protocol.Implementation.create)
        self._manager = guarded("create", implementation.create, setup)
        require_methods(self._manager, capabilities)
        self.layout: Layout = self.call("layout")
        check_layout(self.layout, setup)

    def call(self, method: str, *arguments: object) -> Any:
        return guarded(method, getattr(self._manager, method), *arguments)

    def count(self, method: str, *arguments: object) -> int:
        answer = self.call(method, *arguments)
        require_form(is_count(answer), method, "a count of tokens", answer)
        return int(answer)

    def admit(self, request: protocol.Request) -> int | Admission:
        answer = self.call("admit", replace(request, tokens=list(request.tokens)))
        if isinstance(answer, Admission):
            return answer
        require_form(is_count(answer), "admit", "a count of tokens, or an Admission", answer)
        return int(answer)

    def reserve(self, wanted: dict[str, int]) -> Reservation:
        answer: Reservation = self.call("reserve", wanted)
        require_form(isinstance(answer, Reservation), "reserve", "a Reservation", answer)
        granted, preempted, copies = answer.granted, answer.preempted, answer.copies
        if isinstance(granted, Mapping):  # It may be lazy, and so run the backend's code.
            granted = guarded("reserve", dict, granted)
        ranges = isinstance(granted, Mapping) and all(
            isinstance(span, range) and span.step == 1 and 0 <= span.start < span.stop
            for span in granted.values()
        )
        require_form(ranges, "reserve", "`granted` to map ids to non-empty ranges", granted)
        ids = isinstance(preempted, Collection) and all(isinstance(i, str) for i in preempted)
        require_form(ids, "reserve", "`preempted` to hold request ids", preempted)
        inside = is_list_of(copies, protocol.Copy) and all(map(self._lies_in_pools, copies))
        require_form(inside, "reserve", "`copies` to be Copy values within their pools", copies)
        notices = is_list_of(answer.notices, protocol.Notice)
        notices = notices and all(n.topic in ("overlap", "policy") for n in answer.notices)
        wanted_form = "`notices` to be a list of Notice values on overlap or policy"
        require_form(notices, "reserve", wanted_form, answer.notices)
        # The backend may go on using its own containers.
        return replace(answer, granted=granted, preempted=[*preempted], copies=[*copies])

    def slots(self, request: str, group: int, span: range) -> NDArray[np.int64]:
        answer = self.call("slots", request, group, span.start, span.stop)
        slots = guarded("slots", np.asarray, answer)
        whole = slots.ndim == 1 and (slots.dtype.kind in "iu" or not len(slots))
        require_form(whole and len(slots) <= len(span), "slots", f"{len(span)} integers", answer)
        slots = slots.astype(np.int64)
        limit = self.slot_count(self.layout.groups[group].pool)
        # Seen as unsigned, a negative slot is too large as well.
        if len(slots) < len(span) or slots.view(np.uint64).max() >= limit:
            first = int(np.append(slots.view(np.uint64) >= limit, True).argmax())
            raise Violation(
                "PAGE-1",
                f"{request} has no slot for a position that it needs",
                request=request,
                position=f"{span[first]} (group {group})",
                expected=f"a slot in [0, {limit})",
                found=slots[first] if first < len(slots) else "the table ends before it",
            )
        return slots

    def usage(self) -> Sequence[Usage]:
        answer: Sequence[Usage] = self.call("usage")
        sound = is_list_of(answer, Usage) and len(answer) == len(self.layout.pools)
        sound = sound and all(
            isinstance(n, int | np.integer) for u in answer for n in vars(u).values()
        )
        require_form(sound, "usage", "a list with one Usage of integers per pool", answer)
        return list(answer)

    def stats(self, method: str, *arguments: object) -> dict[str, int]:
        answer = self.call(method, *arguments)
        sound = isinstance(answer, protocol.Stats) and all(map(is_count, vars(answer).values()))
        require_form(sound, method, "a Stats of counts", answer)
        return dict(vars(answer))

    def slot_count(self, pool: int) -> int:
        found = self.layout.pools[pool]
        return (found.pages + found.reserved) * found.slots_per_page

    def _lies_in_pools(self, copy: protocol.Copy) -> bool:
        target_pool = copy.pool if copy.target_pool is None else copy.target_pool
        return all(
            all(map(is_count, (pool, first, copy.count)))
            and pool < len(self.layout.pools)
            and first + copy.count <= self.slot_count(pool)
            for pool, first in ((copy.pool, copy.source), (target_pool, copy.target))
        )
