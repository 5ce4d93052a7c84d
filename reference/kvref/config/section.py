"""What all the models share: how they treat stray keys, apply rules and describe themselves."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, ClassVar, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, model_validator

from kvref.config.conditions import Rule, Schema
from kvref.config.problem import ConfigWarning, Problem
from kvref.config.renames import RENAMED, RENAMES
from kvref.config.wording import shown

QUIET = {"warn": False}
"""The validation context of a caller that reports the warnings itself."""


def setting(
    description: str,
    *,
    status: Literal["stable", "beta", "prototype", "deprecated"] = "stable",
    added_bounds: bool = False,
    **constraints: Any,
) -> Any:
    """Return a pydantic field. `added_bounds` marks bounds that TensorRT-LLM does not check."""
    extra: dict[str, Any] = {"x-status": status}
    if status == "deprecated":
        extra["deprecated"] = True
    if added_bounds:
        extra["x-added-bounds"] = True
    return Field(description=description, json_schema_extra=extra, **constraints)


def _complete_schema(schema: Schema, section: "type[Section]") -> None:
    """Add a section's renamed keys and its rules to the JSON Schema that pydantic made for it."""
    for name, field in schema["properties"].items():
        field.pop("title", None)
        path = (*section.location, name)
        former_names = sorted(".".join(rename.old) for rename in RENAMES if rename.new == path)
        if former_names:
            field["x-former-names"] = former_names
    for rename in RENAMES:
        if rename.old[:-1] == section.location and not rename.still_accepted:
            # The old key accepts no value. It is listed only so that an editor shows the advice.
            refusal = {"not": {}, "doNotSuggest": True, "errorMessage": rename.advice()}
            schema["properties"][rename.old[-1]] = refusal
    defaults = section.model_construct()
    rule_schemas = []
    for rule in section.rules:
        rule_schema = rule.schema(defaults)
        if rule_schema:
            rule_schemas.append(rule_schema)
    if rule_schemas:
        schema["allOf"] = rule_schemas


class Section(BaseModel):
    """The base of the models: one mapping in `llm_args`, with the rules between its fields."""

    model_config = ConfigDict(
        extra="forbid",
        json_schema_extra=_complete_schema,
        defer_build=True,
        protected_namespaces=(),  # Older pydantic warns of the field `model_key`.
    )

    location: ClassVar[tuple[str, ...]] = ()
    """The keys that lead to this section from the top of `llm_args`."""
    rules: ClassVar[tuple[Rule, ...]] = ()

    @classmethod
    def section_at(cls, name: str) -> "type[Section] | None":
        """Return the model of the field `name`, if that field is a section or an optional one."""
        annotation = cls.model_fields[name].annotation
        for choice in (annotation, *get_args(annotation)):
            if inspect.isclass(choice) and not get_args(choice) and issubclass(choice, Section):
                return choice
        return None

    @classmethod
    def sections(cls) -> "Iterator[type[Section]]":
        """Yield this section, and those inside it at any depth."""
        yield cls
        for name in cls.model_fields:
            inner = cls.section_at(name)
            if inner is not None:
                yield from inner.sections()

    @classmethod
    def stray_keys(cls, data: Mapping[Any, Any], judge_unknown: "UnknownKeyJudge") -> list[Problem]:
        """Return the problems of those keys in `data` that are no fields of this section."""
        if cls.model_config["extra"] != "forbid":
            return []
        found = []
        for key in data:
            if key in cls.model_fields:
                continue
            name = key if isinstance(key, str) else shown(key)
            path = (*cls.location, name)
            if path in RENAMED:
                found.append(Problem("error", path, RENAMED[path].advice()))
            else:
                found += judge_unknown(cls, name)
        return found

    def broken_rules(self, *, check_host: bool = True) -> Iterator[Problem]:
        """Yield a problem for each broken rule. `check_host` includes those about this machine."""
        for rule in self.rules:
            if rule.reads_host and not check_host:
                continue
            if rule.is_broken_by(self):
                path = (*self.location, *rule.at.split("."))
                yield Problem(rule.severity, path, rule.explain(self))

    def fill(self, **values: object) -> None:
        """Set fields without adding them to `model_fields_set`, which lists what the user gave."""
        self.__dict__.update(values)

    def _resolve(self) -> None:
        """Fill in the values that follow from others."""

    @model_validator(mode="wrap")
    @classmethod
    def _judge(cls, data: Any, handler: Any, info: ValidationInfo) -> Any:
        """Check the keys, then the fields, then the rules, and at last fill in derived values."""
        # An instance was checked when it was made. Its derived values could now break a rule.
        if isinstance(data, cls):
            return handler(data)
        if isinstance(data, Mapping):
            refuse_errors(cls.stray_keys(data, refuse_unknown))
        section = handler(data)
        found = list(section.broken_rules())
        refuse_errors(found)
        if info.context != QUIET:
            for problem in found:
                warnings.warn(str(problem), ConfigWarning, stacklevel=3)
        section._resolve()
        return section


UnknownKeyJudge = Callable[[type[Section], str], list[Problem]]
"""Returns the problems of a key that is neither a field of the section nor a former name of one."""


def refuse_unknown(section: type[Section], key: str) -> list[Problem]:
    return [Problem("error", (*section.location, key), f"unknown key. {_hint(section, key)}")]


def _hint(section: type[Section], key: str) -> str:
    """Return advice on an unknown key: the section that it belongs in, or a similar name."""
    for other in Section.__subclasses__():
        if key in other.model_fields and other.model_config["extra"] == "forbid":
            return f"Did you mean {'.'.join((*other.location, key))}? Move it there."
    similar = get_close_matches(key[:100].lower(), section.model_fields, n=1)
    if similar:
        return f"Did you mean {similar[0]}?"
    return "Check its spelling, and the release that it is meant for."


def refuse_errors(found: list[Problem]) -> None:
    """Raise a `ValueError` that lists every error among these problems, if there is any."""
    errors = [str(problem) for problem in found if problem.severity == "error"]
    if errors:
        raise ValueError("\n".join(errors))
