"""The manifest file."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvconform.resources import shipped

VERSION = 1


class ManifestError(Exception):
    """A manifest cannot be read. The message is for the user."""


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Row(_Record):
    """One setting: a field that is not a section."""

    path: str
    type: str
    """Alternatives joined by `|`. `literal` stands for `allowed_values`."""
    required: bool
    default: Any
    bounds: dict[str, Any]
    """JSON Schema keywords. Those of a collection's members begin with `items.`."""
    added_bounds: bool
    """Whether the bounds go beyond what upstream checks."""
    allowed_values: list[Any]
    status: str
    former_names: list[str]


class Trigger(NamedTuple):
    """A key that a file must have before it can break a rule."""

    path: str
    values: list[Any] | None
    """The key must have one of these, if the rule lists any."""


class SectionRow(_Record):
    """A mapping of settings. The root has the empty path."""

    path: str
    required: bool
    nullable: bool
    accepts_unknown_keys: bool
    status: str
    retired_keys: list[str]
    rules: dict[str, str]
    """The cross-field rules in its schema: a digest of each condition, and its message."""
    triggers: dict[str, list[Trigger]] = Field(default={}, exclude=True)
    """Each rule's triggers, by its digest. Only `build` gives them, as they are not saved."""


class Manifest(_Record):
    version: int = VERSION
    model: str
    upstream: str | None = None
    fields: list[Row]
    sections: list[SectionRow]

    def text(self) -> str:
        return json.dumps(self.model_dump(), indent=2, sort_keys=True) + "\n"


def load(path: Path) -> Manifest:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ManifestError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ManifestError(f"{path} is not JSON: {error}.") from error
    if not isinstance(content, dict) or "version" not in content:
        raise ManifestError(f"{path} is not a manifest of kvconform: it has no version.")
    if content["version"] != VERSION:
        raise ManifestError(
            f"{path} has version {content['version']!r}, and this kvconform reads {VERSION}."
        )
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise ManifestError(f"{path} is not a manifest: {place}: {first['msg']}.") from error


def golden() -> Manifest:
    """The committed manifest of `llm_args`. A wheel carries it inside the package."""
    return load(shipped("golden/llm_args_golden_manifest.json"))


def type_atoms(text: str) -> set[str]:
    """`list[int|str]|none` gives `list[int]`, `list[str]` and `none`."""
    atoms, outer, name = set(), list[str](), ""
    for character in text + "|":
        if character == "[":
            outer.append(f"{name}[")
        elif character not in "|]":
            name += character
            continue
        elif name:
            atoms.add("".join(outer) + name + "]" * len(outer))
        if character == "]":
            del outer[-1:]
        name = ""
    return atoms
