"""The only door to the implementation. Whatever a call raises or returns is checked here."""

import reprlib
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

from kvconform import protocol
from kvconform.engine.errors import NoVerdict, Violation
from kvconform.engine.rules import Rule
from kvconform.protocol import Admission, Capability, Layout, Reservation, Usage

T = TypeVar("T")

_INTERFACES: dict[Capability | None, type] = {
    None: protocol.Manager,
    Capability.PROBE: protocol.Probing,
    Capability.TENSORS: protocol.OwningTensors,
    Capability.CLOSE_CONVERSATION: protocol.ClosingConversations,
    Capability.STATS: protocol.Counting,
    Capability.EVENTS: protocol.Announcing,
    Capability.REVERT: protocol.Reverting,
    Capability.SUSPEND: protocol.Suspending,
    Capability.RESET: protocol.Resetting,
    Capability.DRAFTS: protocol.Speculating,
}
_TRAIT_TYPES = get_type_hints(protocol.Traits)
_brief = reprlib.Repr()
_brief.maxother = 200


def is_count(value: object) -> bool:
    if type(value) is int:
        return value >= 0
    return isinstance(value, np.integer) and int(value) >= 0


def is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, (list, tuple, Sequence)) and all(
        isinstance(item, kind) for item in value
    )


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
            call=f"{name}({', '.join(map(_brief.repr, arguments))})",
            where=f"{frame.filename}:{frame.lineno} in {frame.name}",
        ) from error


def require_form(holds: bool, call: str, expected: str, found: object) -> None:
    if not holds:
        message = f"{call} gave a malformed answer"
        raise Violation("CALL-2", message, expected=expected, found=_brief.repr(found))


class Backend:
    def __init__(
        self,
        implementation: protocol.Implementation,
        capabilities: Collection[Capability],
        setup: protocol.Setup,
    ) -> None:
        self._manager = guarded("create", implementation.create, setup)
        for capability, interface in _INTERFACES.items():
            if capability is None or capability in capabilities:
                self._require_methods(interface, capability)
        self.layout: Layout = self.call("layout")
        _check_layout_form(self.layout)
        _check_layout(self.layout, setup)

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
        require_form(notices, "reserve", "`notices` to be a list of Notice values", answer.notices)
        # The backend may go on using its own containers.
        return replace(answer, granted=dict(granted), preempted=[*preempted], copies=[*copies])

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

    def _require_methods(self, interface: type, capability: Capability | None) -> None:
        for method in vars(interface):
            if not method.startswith("_") and not callable(getattr(self._manager, method, None)):
                why = f"capability `{capability.value}`" if capability else "every manager"
                raise NoVerdict(
                    f"the manager ({type(self._manager).__name__}) has no method `{method}`, "
                    f"which {why} needs"
                )


def _check_layout_form(layout: Layout) -> None:
    sound = (
        isinstance(layout, Layout)
        and is_list_of(layout.pools, protocol.Pool)
        and is_list_of(layout.groups, protocol.Group)
        and isinstance(layout.traits, protocol.Traits)
        and all(is_count(n) for p in layout.pools for n in (p.pages, p.slots_per_page, p.reserved))
        and all(pool.tier in ("device", "host", "disk") for pool in layout.pools)
        and all(pool.slots_per_page for pool in layout.pools)
        and all(is_list_of(group.layers, int) and group.layers for group in layout.groups)
        and all(is_count(group.pool) and group.pool < len(layout.pools) for group in layout.groups)
    )
    require_form(sound, "layout", "a Layout whose groups name its layers and pools", layout)
    for name, kind in _TRAIT_TYPES.items():
        value = getattr(layout.traits, name)
        if get_origin(kind) is Literal:
            require_form(value in get_args(kind), "layout", f"{name} in {get_args(kind)}", value)
        else:
            least = int(name == "hit_granularity")
            lawful = type(value) is bool if kind is bool else is_count(value) and value >= least
            require_form(lawful, "layout", f"a valid {kind.__name__} for {name}", value)


def _check_layout(layout: Layout, setup: protocol.Setup) -> None:
    def require(holds: bool, message: str, expected: object, found: object) -> None:
        if not holds:
            raise Violation("CALL-3", message, expected=expected, found=found)

    size, used = setup.tokens_per_block, layout.tokens_per_block
    require(used == size, f"the manager uses blocks of {used}, and was given {size}", size, used)
    layers = sorted(index for group in layout.groups for index in group.layers)
    everything = list(range(len(setup.layers)))
    require(layers == everything, "the groups do not hold each layer once", everything, layers)
    for group in layout.groups:
        rules = {Rule.of(setup.layers[index]) for index in group.layers}
        require(len(rules) == 1, "a group mixes layers of different kinds", "one kind", group)
    for index, pool in enumerate(layout.pools):
        pages = setup.blocks * sum(group.pool == index for group in layout.groups)
        require(pool.pages >= pages, f"pool {index} is too small", f"{pages} pages", pool.pages)
    for tier in ("host", "disk"):
        blocks = (
            setup.llm_args["kv_cache_config"].get(f"{tier}_cache_size") or 0
        ) // setup.block_bytes
        found = sum(pool.pages for pool in layout.pools if pool.tier == tier)
        pages = blocks * len(layout.groups)
        require(found >= pages, f"the {tier} tier is too small", f"{pages} pages", found)
