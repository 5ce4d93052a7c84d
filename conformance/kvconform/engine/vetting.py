"""Checks a new manager's methods and layout, before it is used."""

import inspect
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Literal, get_args, get_origin, get_type_hints

from kvconform import protocol
from kvconform.engine.errors import NoVerdict, Violation
from kvconform.engine.forms import is_count, is_list_of, require_form
from kvconform.engine.rules import Rule
from kvconform.protocol import Capability, Layout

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


def require_methods(manager: object, capabilities: Collection[Capability]) -> None:
    for capability, interface in _INTERFACES.items():
        if capability is not None and capability not in capabilities:
            continue
        for name in (name for name in vars(interface) if not name.startswith("_")):
            if not callable(method := getattr(manager, name, None)):
                why = f"capability `{capability.value}`" if capability else "every manager"
                raise NoVerdict(
                    f"the manager ({type(manager).__name__}) has no method `{name}`, "
                    f"which {why} needs"
                )
            require_arguments(method, getattr(interface, name))


def require_arguments(method: Callable[..., object], model: Callable[..., object]) -> None:
    """The method must take, by position, the arguments of the protocol's."""
    function = getattr(method, "__func__", None)
    if inspect.isfunction(function) and (problem := _mismatch(function, model)):
        raise NoVerdict(problem)


@lru_cache(maxsize=256)
def _mismatch(function: Callable[..., object], model: Callable[..., object]) -> str | None:
    names = list(inspect.signature(model).parameters)
    call = f"`{model.__name__}({', '.join(names[1:])})`"
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        return f"{call} must return its answer, not a coroutine or a generator"
    try:
        inspect.signature(function, follow_wrapped=False).bind(*names)
    except TypeError as error:
        return f"the suite calls {call}, which `{function.__qualname__}` does not take: {error}"
    return None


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


def check_layout(layout: Layout, setup: protocol.Setup) -> None:
    _check_layout_form(layout)

    def require(holds: bool, message: str, expected: object, found: object) -> None:
        if not holds:
            raise Violation("CALL-3", message, expected=expected, found=found)

    size, used = setup.tokens_per_block, layout.tokens_per_block
    if (told := getattr(setup.connector, "tokens_per_block", used)) != used:
        message = f"the manager uses blocks of {used}, while its connector is told {told}"
        raise Violation("CONN-4", message, expected=used, found=told)
    require(used == size, f"the manager uses blocks of {used}, and was given {size}", size, used)
    layers = sorted(index for group in layout.groups for index in group.layers)
    everything = list(range(len(setup.layers)))
    require(layers == everything, "the groups do not hold each layer once", everything, layers)
    for group in layout.groups:
        rules = {Rule.of(setup.layers[index]) for index in group.layers}
        require(len(rules) == 1, "a group mixes layers of different kinds", "one kind", group)
    # Under `pool_ratio` a group may have less than its even share.
    blocks = 1 if setup.llm_args["kv_cache_config"].get("pool_ratio") else setup.blocks
    for index, pool in enumerate(layout.pools):
        pages = blocks * sum(group.pool == index for group in layout.groups)
        require(pool.pages >= pages, f"pool {index} is too small", f"{pages} pages", pool.pages)
    for tier in ("host", "disk"):
        blocks = (
            setup.llm_args["kv_cache_config"].get(f"{tier}_cache_size") or 0
        ) // setup.block_bytes
        found = sum(pool.pages for pool in layout.pools if pool.tier == tier)
        pages = blocks * len(layout.groups)
        require(found >= pages, f"the {tier} tier is too small", f"{pages} pages", found)
