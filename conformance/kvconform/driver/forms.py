"""Turns the protocol's annotations into forms: types against which pydantic validates a value."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    InstanceOf,
    StrictBool,
    TypeAdapter,
    ValidationError,
)
from typing_extensions import TypedDict

from kvconform.protocol.bounds import Truthy


class Forms:
    """The forms of Python values. A subclass has those of another source, such as the pipe."""

    other_integers: type = np.integer

    def __init__(self, special: Mapping[Any, Any]) -> None:
        """`special` has the form of each annotation that does not follow the general rules."""
        self._special = {bool: StrictBool, Truthy: Any, **special}
        # A dataclass must have only one form, or a JSON schema defines it several times.
        self.of = cache(self._derive)

    def of_fields(self, kind: Any) -> dict[str, Any]:
        """The forms of a dataclass's fields."""
        hints = get_type_hints(kind, include_extras=True)
        return {name: self.of(hint) for name, hint in hints.items()}

    def _derive(self, hint: Any) -> Any:
        origin = get_origin(hint)
        parts = get_args(hint)
        if hint in self._special:
            return self._special[hint]
        if hint is int:
            return self.integer(least=0)
        if origin is Annotated:
            return self.integer(parts[1].least)
        if is_dataclass(hint):
            return self.record(hint)
        if origin in (Union, UnionType):
            return Union[tuple(map(self.of, parts))]  # noqa: UP007
        if origin in (Sequence, Collection, list, Mapping, dict):
            return self.container(origin, parts)
        return hint

    def integer(self, least: int | None) -> Any:
        """Python's own integers are tried first, as they need no call back into Python."""
        plain: Any = Annotated[int, Field(strict=True, ge=least)]
        converted = BeforeValidator(self._as_int)
        return Annotated[plain | Annotated[plain, converted], Field(union_mode="left_to_right")]

    def _as_int(self, value: Any) -> object:
        is_integer = isinstance(value, self.other_integers) and not isinstance(value, bool)
        return int(value) if is_integer else value

    def container(self, origin: Any, parts: tuple[Any, ...]) -> Any:
        """A collection, or a sequence of dataclasses, becomes a list."""
        form = (list if origin is Collection else origin)[tuple(map(self.of, parts))]
        item_types = get_args(parts[0]) or parts
        if origin is Sequence and all(map(is_dataclass, item_types)):
            return Annotated[form, AfterValidator(list)]
        return form

    def record(self, kind: Any) -> Any:
        fields = TypeAdapter(TypedDict(kind.__name__, self.of_fields(kind)))  # type: ignore[operator]
        needs_no_copy = set(get_type_hints(kind).values()) == {int}

        def validate(value: object) -> object:
            valid = fields.validator.validate_python(vars(value))
            return value if needs_no_copy else kind(**valid)

        return Annotated[InstanceOf[kind], AfterValidator(validate)]  # type: ignore[misc]


def methods_of(*interfaces: type) -> dict[str, Any]:
    return {
        name: method
        for interface in interfaces
        for name, method in vars(interface).items()
        if not name.startswith("_")
    }


def first_problem(error: ValidationError, *root: str) -> tuple[str, object]:
    """Where a value is wrong and how, and what was found there."""
    # In a union of classes, the value's own class has more to say than those that it is not.
    first = min(error.errors(), key=lambda problem: problem["type"] == "is_instance_of")
    # The names that pydantic gives to the members of a union are left out.
    keys = [str(key) for key in first["loc"] if not set("[-") & set(str(key))]
    place = ".".join([*root, *keys]) or "the answer"
    return f"{place}: {first['msg'].removeprefix('Value error, ')}", first["input"]
