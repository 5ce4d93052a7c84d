"""The form that a manager's methods, answers and layout must have."""

import inspect
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, InstanceOf, TypeAdapter

from kvconform import protocol
from kvconform.driver.errors import NoVerdict, Violation
from kvconform.driver.forms import Forms, methods_of
from kvconform.driver.rules import Rule, blocks_for, pages_per_block
from kvconform.protocol.manager import ALL_INTERFACES, INTERFACES

_repr = reprlib.Repr()
_repr.maxother = 200
brief = _repr.repr


def _is_a_step(span: range) -> range:
    if span.step != 1 or not 0 <= span.start <= span.stop:
        raise ValueError("a grant is a range of consecutive positions")
    return span


def _read_whole(mapping: Any) -> object:
    """A lazy mapping runs the backend's code, whose exceptions pydantic must not catch."""
    return {**mapping} if hasattr(mapping, "keys") else mapping


_Grants = Mapping[str, Annotated[InstanceOf[range], AfterValidator(_is_a_step)]]
_FORMS = Forms(
    {
        Mapping[str, range]: Annotated[_Grants, BeforeValidator(_read_whole)],
        protocol.Admission: InstanceOf[protocol.Admission],
        # A KV event only repeats these from a request, and `KvEventCheck` judges their fields.
        protocol.Scope: protocol.Scope,
        Sequence[protocol.Media]: Sequence[protocol.Media],
    }
)
_JUDGED_BY_THE_CALLER = ("slots", "read", "read_tier", "store_entries")
"""These give arrays, which NumPy checks faster, and a store, which must not be copied."""

ANSWERS: dict[str, TypeAdapter[Any]] = {
    name: TypeAdapter(_FORMS.of(method.__annotations__["return"]))
    for name, method in methods_of(*ALL_INTERFACES, protocol.Parsing).items()
    if method.__annotations__["return"] is not None and name not in _JUDGED_BY_THE_CALLER
}
"""The validator of each call's answer. It returns a copy, so the backend may reuse its own."""


def malformed(call: str, expected: str, found: object) -> Violation:
    message = f"{call} gave a malformed answer"
    return Violation("CALL-2", message, gist=call, expected=expected, found=brief(found))


def require_methods(manager: object, declared: protocol.Declaration) -> None:
    interfaces = {"every manager": protocol.Manager} | {
        f"capability `{c.value}`": methods
        for c, methods in INTERFACES.items()
        if c in declared.capabilities
    }
    if declared.connector:
        interfaces["`Declaration.connector`"] = protocol.Transferring
    for who, interface in interfaces.items():
        require_interface(manager, interface, who)


def require_interface(manager: object, interface: type, who: str) -> None:
    for name, model in methods_of(interface).items():
        if not callable(method := getattr(manager, name, None)):
            kind = type(manager).__name__
            raise NoVerdict(f"the manager ({kind}) has no method `{name}`, which {who} needs")
        require_arguments(method, model)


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


def check_layout(layout: protocol.Layout, setup: protocol.Setup) -> None:
    def require(holds: bool, message: str, expected: object, found: object) -> None:
        if not holds:
            raise Violation("CALL-3", message, expected=expected, found=found)

    if not all(group.layers and group.pool < len(layout.pools) for group in layout.groups):
        raise malformed("layout", "groups that name their layers and a pool", layout.groups)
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
        if not group.ring:  # Sinks that lie in the same blocks need the same pages.
            rules = {replace(rule, sinks=blocks_for(rule.sinks, size)) for rule in rules}
        require(len(rules) == 1, "a group mixes layers of different kinds", "one kind", group)
        own = {setup.layers[index].tokens_per_block or size for index in group.layers}
        if own != {group.tokens_per_block or size}:
            message = "a group does not use the block size of its layers"
            raise Violation("GROUP-1", message, expected=sorted(own), found=group)
    settings = setup.llm_args["kv_cache_config"]
    # Under `pool_ratio` or a budget in bytes, a group may have less than its even share.
    blocks = 1 if settings.get("pool_ratio") or setup.rank_bytes else setup.blocks
    for index, pool in enumerate(layout.pools):
        pages = blocks * sum(pages_per_block(g, size) for g in layout.groups if g.pool == index)
        require(pool.pages >= pages, f"pool {index} is too small", f"{pages} pages", pool.pages)
    for tier in ("host", "disk"):
        pages = (settings.get(f"{tier}_cache_size") or 0) // setup.block_bytes * len(layout.groups)
        found = sum(pool.pages for pool in layout.pools if pool.tier == tier)
        require(found >= pages, f"the {tier} tier is too small", f"{pages} pages", found)
