"""The protocol's calls and values as JSON. Their forms follow from its type annotations."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import MISSING, fields
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_type_hints

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    TypeAdapter,
    with_config,
)
from pydantic_core import to_json
from typing_extensions import NotRequired, TypedDict

from kvconform import protocol
from kvconform.driver.forms import Forms, methods_of
from kvconform.jsonfiles import DIALECT
from kvconform.protocol.bounds import Truthy
from kvconform.protocol.manager import ALL_INTERFACES

VERSION = 1
MAX_LINE_BYTES = 64 * 2**20

_DERIVED = {"tokens_per_block": int, "blocks": int, "max_requests": int, "block_bytes": int}
"""The properties of a `Setup`. They are sent, so that no program has to work them out."""


def _array(dtype: type, least: int, bound: int) -> Any:
    item = Annotated[StrictInt, Field(ge=least, lt=bound)]
    return Annotated[list[item], AfterValidator(partial(np.array, dtype=dtype))]


_SPECIAL_FORMS: dict[Any, Any] = {
    Truthy: StrictBool,
    range: Annotated[tuple[StrictInt, StrictInt], AfterValidator(lambda ends: range(*ends))],
    bytes: Annotated[str, Field(pattern="^([0-9a-f]{2})*$"), AfterValidator(bytes.fromhex)],
    Hashable: StrictInt | str,
    NDArray[np.int64]: _array(np.int64, 0, 2**63),
    NDArray[np.uint64]: _array(np.uint64, 0, 2**64),
    Sequence[int] | NDArray[np.integer[Any]]: list[StrictInt],
    Path | protocol.Entries: Path,
    protocol.Connector | None: StrictBool,
    protocol.Manager: None,
}


class _JsonForms(Forms):
    """Each form reads JSON, and gives a value of the annotated type."""

    def integer(self, least: int | None) -> Any:
        """Accept any integer. The driver checks its bounds, without having to stop the program."""
        return StrictInt

    def container(self, origin: Any, parts: tuple[Any, ...]) -> Any:
        json_type: Any = dict if len(parts) == 2 else list
        return json_type[tuple(map(self.of, parts))]

    def record(self, kind: Any) -> Any:
        forms = self.of_fields(kind)
        for field in fields(kind):
            if field.default is not MISSING or field.default_factory is not MISSING:
                forms[field.name] = NotRequired[forms[field.name]]
        form = _object(kind.__name__, forms | (_DERIVED if kind is protocol.Setup else {}))
        return Annotated[form, AfterValidator(lambda given: kind(**_only(given, forms)))]


_FORMS = _JsonForms(_SPECIAL_FORMS)


def _only(given: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name in names}


def _object(name: str, forms: Mapping[str, Any]) -> Any:
    return with_config(ConfigDict(extra="forbid"))(TypedDict(name, forms))  # type: ignore[operator]


class Call:
    """One method of the protocol."""

    def __init__(self, interface: type, name: str) -> None:
        hints = get_type_hints(getattr(interface, name), include_extras=True)
        self.name, self._returns, self._hints = name, hints.pop("return"), hints
        self.has_result = self._returns is not type(None)
        self.is_on_a_manager = interface not in (protocol.Implementation, protocol.Parsing)

    def named(self, arguments: Sequence[Any]) -> dict[str, Any]:
        named = dict(zip(self._hints, arguments, strict=False))
        if "granted" in named:
            named["granted"] = grants_to_send(named["granted"])
        return named

    def read_arguments(self, named: object) -> list[Any]:
        valid = self._arguments.validator.validate_python(named)
        return [valid[name] for name in self._hints]

    @cached_property
    def form_of_arguments(self) -> Any:
        forms = {name: _FORMS.of(hint) for name, hint in self._hints.items()}
        return _object(f"{self.name}_args", forms)

    @cached_property
    def _arguments(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.form_of_arguments)

    @cached_property
    def result(self) -> TypeAdapter[Any]:
        return TypeAdapter(_FORMS.of(self._returns))


def _calls(*interfaces: type) -> dict[str, Call]:
    return {name: Call(each, name) for each in interfaces for name in methods_of(each)}


TO_PROGRAM = _calls(protocol.Implementation, protocol.Parsing, *ALL_INTERFACES)
TO_SUITE = _calls(protocol.Connector)


def line_of(message: Mapping[str, Any]) -> bytes:
    return to_json(message, bytes_mode="hex", fallback=_plain) + b"\n"


def setup_to_send(setup: protocol.Setup) -> dict[str, Any]:
    derived = {name: getattr(setup, name) for name in _DERIVED}
    return vars(setup) | derived | {"connector": setup.connector is not None}


def grants_to_send(granted: Mapping[str, Any]) -> dict[str, Any]:
    """Write each grant as `[start, stop]`. `line_of` would list all of a range's numbers.

    A grant that is not a plain range is sent as its `repr`, which the other end refuses.
    """
    return {
        name: [span.start, span.stop] if isinstance(span, range) and span.step == 1 else repr(span)
        for name, span in granted.items()
    }


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Collection) else repr(value)


def json_schema() -> dict[str, Any]:
    """The content of `schemas/process.schema.json`."""
    calls = [*TO_PROGRAM.values(), *TO_SUITE.values()]
    kinds = NotRequired[Literal["device", "refusal", "unsupported"] | None]
    unset = NotRequired[None]
    messages = [
        *map(_message, calls),
        _object("result", {"id": int, "result": Any, "error": unset, "kind": unset}),
        _object("error", {"id": int, "error": str, "kind": kinds, "result": unset}),
    ]
    any_message: Any = Union[tuple(messages)]  # noqa: UP007
    adapters = {"line": TypeAdapter[Any](any_message)}
    adapters |= {f"{call.name}_result": call.result for call in calls}
    found, shared = TypeAdapter.json_schemas([(k, "validation", v) for k, v in adapters.items()])
    schemas = {name: schema for (name, _), schema in found.items()}
    return DIALECT | {
        "title": f"One line to or from a program under kvconform, version {VERSION}",
        "description": "The `result` that answers a call has the form `$defs/CALL_result`.",
        **schemas.pop("line"),
        "$defs": shared["$defs"] | schemas,
    }


def _message(call: Call) -> Any:
    forms = {"id": int, "call": Literal[call.name], "args": call.form_of_arguments}
    if call.is_on_a_manager or call.name == "create":
        forms["manager"] = int
    if call.name == "declare":
        forms["version"] = Literal[VERSION]
    return _object(call.name, forms)
