"""Checks what an implementation declares, before any case runs."""

from collections.abc import Collection, Mapping
from numbers import Integral

from kvconform.loading import LoadError, blaming, nearest
from kvconform.protocol import Capability, Declaration, Implementation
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
        return Declaration(
            name=_text("name", declared.name),
            version=_text("version", declared.version),
            capabilities=_capabilities(declared.capabilities),
            block_sizes=_block_sizes(declared.block_sizes),
            warnings=[str(text) for text in _members("warnings", declared.warnings)],
            device=declared.device and _text("device", declared.device),
            has_threads=bool(declared.has_threads),
            connector=declared.connector and _text("connector", declared.connector),
        )


def _text(field: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise LoadError(f"Declaration.{field} must be a string that is not empty, not {value!r}.")
    return str(value)


def _members(field: str, value: object) -> Collection[object]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Collection):
        raise LoadError(f"Declaration.{field} must be a list or a set, not {value!r}.")
    return value


def _capabilities(value: object) -> frozenset[Capability]:
    known = [capability.value for capability in Capability]
    members = _members("capabilities", value)
    for member in members:
        if member not in known:
            raise LoadError(
                f"Declaration.capabilities has the unknown capability {member!r}. "
                + nearest(str(member), known)
            )
    return frozenset(map(Capability, members))


def _block_sizes(value: object) -> frozenset[int] | None:
    if value is None:
        return None
    sizes = set()
    for size in _members("block_sizes", value):
        if isinstance(size, bool) or not isinstance(size, Integral) or int(size) < 1:
            raise LoadError(f"Declaration.block_sizes must hold positive integers, not {size!r}.")
        sizes.add(int(size))
    if not sizes:
        raise LoadError("Declaration.block_sizes is empty. Leave it out to take any size.")
    return frozenset(sizes)
