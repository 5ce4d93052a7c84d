"""The parts of a cross-field rule. Each can test a section, and most can say so in JSON Schema."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from kvref.config.problem import Severity

Schema = dict[str, Any]

INVALID: Any = object()
"""Stands for a value that was refused. No condition holds of it, so it breaks no further rule."""


def _value(section: Any, path: str) -> Any:
    """Return the value at a dotted path, or `INVALID` if a section on the way is null or bad."""
    for name in path.split("."):
        if section is INVALID or section is None:
            return INVALID
        section = getattr(section, name)
    return section


def _at(path: str, schema: Schema, *, required: bool) -> Schema:
    """Return a schema that applies `schema` to the value at a dotted path."""
    for name in reversed(path.split(".")):
        schema = {"properties": {name: schema}}
        if required:
            schema["required"] = [name]
    return schema


@dataclass(frozen=True)
class Where:
    """The condition that the value at a dotted path, be it given or the default, passes a test."""

    path: str
    test: Callable[[Any], object]
    values: Schema
    """A JSON Schema that accepts just the values that pass `test`."""

    def holds(self, section: BaseModel) -> bool:
        value = _value(section, self.path)
        return value is not INVALID and bool(self.test(value))

    def schema(self, defaults: BaseModel) -> Schema:
        # A schema holds of an absent key. That is right only if the default passes the test.
        return _at(self.path, self.values, required=not self.holds(defaults))


@dataclass(frozen=True)
class Given:
    """The condition that the user gave the key at a dotted path, even if with its default value."""

    path: str

    def holds(self, section: BaseModel) -> bool:
        parent, _, name = self.path.rpartition(".")
        owner = _value(section, parent) if parent else section
        return _value(section, self.path) is not INVALID and name in owner.model_fields_set

    def schema(self, defaults: BaseModel) -> Schema:
        return _at(self.path, {}, required=True)


@dataclass(frozen=True)
class Computed:
    """The condition that the values at some paths pass a test that JSON Schema cannot state."""

    paths: tuple[str, ...]
    test: Callable[..., object]

    def holds(self, section: BaseModel) -> bool:
        values = [_value(section, path) for path in self.paths]
        return all(value is not INVALID for value in values) and bool(self.test(*values))

    def schema(self, defaults: BaseModel) -> None:
        return None


Condition = Where | Given | Computed


def one_of(path: str, *values: object) -> Where:
    return Where(path, lambda value: value in values, {"enum": list(values)})


def none_of(path: str, *values: object) -> Where:
    return Where(path, lambda value: value not in values, {"not": {"enum": list(values)}})


def in_use(path: str) -> Where:
    """Return the condition that the value is not null, false, zero or empty."""
    return none_of(path, None, False, 0, "", [])


@dataclass(frozen=True)
class Rule:
    """There is a problem at the dotted path `at` when all the conditions hold."""

    severity: Severity
    at: str
    when: tuple[Condition, ...]
    message: str
    """The text of the problem, in which `{value}` stands for the value at `at`."""
    reads_host: bool = False
    """Whether the rule depends on the machine that checks it, as on whether a directory exists."""

    def explain(self, section: BaseModel) -> str:
        return self.message.format(value=_value(section, self.at))

    def is_broken_by(self, section: BaseModel) -> bool:
        return all(condition.holds(section) for condition in self.when)

    def schema(self, defaults: BaseModel) -> Schema | None:
        """Return the rule as a JSON Schema, or `None` if it is a warning or cannot be stated so."""
        parts = [condition.schema(defaults) for condition in self.when]
        if self.severity == "warning" or None in parts:
            return None
        # yaml-language-server shows `errorMessage` in place of "matches a forbidden schema".
        return {"not": {"allOf": parts}, "errorMessage": f"{self.at}: {self.message}"}


def error(at: str, message: str, *when: Condition, reads_host: bool = False) -> Rule:
    return Rule("error", at, when, message, reads_host)


def warning(at: str, message: str, *when: Condition) -> Rule:
    return Rule("warning", at, when, message)
