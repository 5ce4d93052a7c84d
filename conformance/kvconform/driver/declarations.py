"""Checks what an implementation declares, before any case runs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from numbers import Integral
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, TypeAdapter, ValidationError

from kvconform.driver.forms import Forms, first_problem
from kvconform.loading import LoadError, blaming, nearest
from kvconform.protocol import Capability, Declaration, Implementation
from kvconform.protocol.bounds import Truthy
from kvconform.protocol.declaration import PROTOCOL_VERSION


def declaration_of(implementation: Implementation, options: Mapping[str, str]) -> Declaration:
    """The declaration, with its collections as frozen sets. Raises `LoadError` for a bad one."""
    with blaming("declare(options)"):
        declared: object = implementation.declare(dict(options))
        if not isinstance(declared, Declaration):
            raise LoadError(
                f"declare(options) must return a kvconform.protocol.Declaration, not {declared!r}."
            )
        if declared.protocol != PROTOCOL_VERSION:
            raise LoadError(
                f"The adapter is written for protocol version {declared.protocol!r}, "
                f"and this kvconform speaks version {PROTOCOL_VERSION}."
            )
        # A subclass may keep a field on the class, where the form would not look for it.
        given = {field.name: getattr(declared, field.name) for field in fields(Declaration)}
        try:
            valid = _DECLARATION.validate_python(Declaration(**given))
        except ValidationError as error:
            problem, found = first_problem(error, "Declaration")
            raise LoadError(f"{problem}, not {found!r}.") from None
    if valid.block_sizes == frozenset():
        raise LoadError("Declaration.block_sizes is empty. Leave it out to take any size.")
    return valid


def _text(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("Input should be a string that is not empty")
    return str(value)


def _members(value: object) -> list[object]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Collection):
        raise ValueError("Input should be a list or a set")
    return list(value)


def _capability(value: object) -> Capability:
    known = [capability.value for capability in Capability]
    if value not in known:
        raise LoadError(
            f"Declaration.capabilities has the unknown capability {value!r}. "
            + nearest(str(value), known)
        )
    return Capability(value)


class _DeclaredForms(Forms):
    other_integers = Integral

    def container(self, origin: Any, parts: tuple[Any, ...]) -> Any:
        item = self.of(parts[0])
        return Annotated[frozenset[item], BeforeValidator(_members)]  # type: ignore[valid-type]


_Printed = Annotated[Any, AfterValidator(str)]
_FORMS = _DeclaredForms(
    {
        int: int,
        str: Annotated[Any, AfterValidator(_text)],
        str | None: Annotated[Any, AfterValidator(lambda text: text and _text(text))],
        Truthy: Annotated[Any, AfterValidator(bool)],
        Capability: Annotated[Any, AfterValidator(_capability)],
        Sequence[str]: Annotated[list[_Printed], BeforeValidator(_members)],
    }
)
_DECLARATION: TypeAdapter[Declaration] = TypeAdapter(_FORMS.of(Declaration))
