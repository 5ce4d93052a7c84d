"""The built-in adapters. No other part of the suite imports a backend."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import signature
from typing import Any, TypeVar
from uuid import uuid4

from kvconform.protocol import DeviceError, Setup

_Kind = TypeVar("_Kind")


def untried(backend: str, version: str, *tried: str) -> list[str]:
    """A warning for `Declaration.warnings`, unless the adapter has been run on this version."""
    if version.partition("+")[0] in tried:
        return []
    return [
        f"This adapter has been tried with {backend} {', '.join(tried)}, not with {version}. "
        "It calls internal interfaces, so check a failure against the adapter first."
    ]


def check_options(
    backend: str,
    given: Mapping[str, str],
    known: Mapping[str, Sequence[str]],
    checked_elsewhere: Sequence[str] = (),
) -> None:
    """Raise `ValueError` for an option or a value that is not `known`. `N` stands for any number.

    `checked_elsewhere` names the backend's other options, so that the error lists them too.
    """
    for key, value in given.items():
        form = "N" if value.isdecimal() else value
        if value == "N" or form not in known.get(key, ()):
            choices = [f"{name}={'|'.join(values)}" for name, values in known.items()]
            choices += [name for name in checked_elsewhere if name not in known]
            takes = "; ".join(choices)
            raise ValueError(f"{backend} has no option {key}={value}. It takes: {takes or 'none'}")


def require_cpu(backend: str, setup: Setup) -> None:
    if setup.device not in (None, "cpu"):
        raise DeviceError(f"the {backend} adapter runs on the CPU alone")


def is_caching(setup: Setup) -> bool:
    """Whether prefix reuse is on."""
    return bool(setup.llm_args["kv_cache_config"].get("enable_block_reuse", True))


def has_parameter(function: Callable[..., Any], name: str) -> bool:
    return name in signature(function).parameters


def unique_id(name: str) -> str:
    """Return a new id for the engine's request. The suite may use one name for several in turn."""
    return f"{name}#{uuid4().hex[:8]}"


def name_of(request_id: str) -> str:
    """Return the suite's name for the request that has this `unique_id`."""
    return request_id.rpartition("#")[0]


def layers_by_kind(kinds: Iterable[_Kind]) -> dict[_Kind, list[int]]:
    """Group the layers' indices by kind. `kinds` has one item for each layer."""
    indices: dict[_Kind, list[int]] = {}
    for index, kind in enumerate(kinds):
        indices.setdefault(kind, []).append(index)
    return indices
