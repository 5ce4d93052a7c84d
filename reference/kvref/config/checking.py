"""Finds every problem of an `llm_args` document at once.

Validating with a model reports less: it checks keys, fields and rules in turn, and stops after the
first of those stages that fails.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, get_args

from pydantic import TypeAdapter, ValidationError

from kvref.config.conditions import INVALID
from kvref.config.models import LlmArgs
from kvref.config.problem import Problem
from kvref.config.section import QUIET, Section, UnknownKeyJudge, refuse_errors, refuse_unknown
from kvref.config.wording import expected, shown


def problems(
    document: Mapping[Any, Any], *, allow_unknown: bool = False, check_host: bool = True
) -> list[Problem]:
    """Return the errors and warnings of `llm_args`. A rule is skipped if it reads an invalid field.

    `allow_unknown` makes warnings of unknown keys, but not of renamed or removed ones.
    `check_host=False` leaves out what depends on this machine: whether a directory exists.
    """
    judge_unknown = _warn_of_unknown if allow_unknown else refuse_unknown
    _, found = examine(LlmArgs, document, judge_unknown, check_host=check_host)
    return found


def _warn_of_unknown(section: type[Section], key: str) -> list[Problem]:
    return [problem._replace(severity="warning") for problem in refuse_unknown(section, key)]


def examine(
    model: type[Section],
    document: Mapping[Any, Any],
    judge_unknown: UnknownKeyJudge,
    *,
    check_host: bool,
) -> tuple[Section, list[Problem]]:
    """Return the document as a `model`, with `INVALID` for each refused value, and its problems."""
    walk = _Walk(judge_unknown, check_host)
    settings = walk.section(model, document)
    return settings, walk.found


def parse(document: Mapping[Any, Any]) -> tuple[LlmArgs, list[Problem]]:
    """Return the settings and their warnings, or raise a `ValueError` that lists every error."""
    found = problems(document)
    refuse_errors(found)
    return LlmArgs.model_validate(document, context=QUIET), found


@dataclass
class _Walk:
    """One pass over a document. It validates each field alone, and collects problems in `found`."""

    judge_unknown: UnknownKeyJudge
    check_host: bool
    found: list[Problem] = field(default_factory=list)

    def section(self, model: type[Section], data: object) -> Any:
        """Return `data` as an instance of `model`, or `INVALID` if it is no mapping."""
        if isinstance(data, model):
            return data
        if not isinstance(data, Mapping):
            message = f"{shown(data)} is not allowed. Write a mapping of settings, or {{}}."
            self.found.append(Problem("error", model.location, message))
            return INVALID
        self.found += model.stray_keys(data, self.judge_unknown)
        values = {}
        for name, info in model.model_fields.items():
            if name in data:
                values[name] = self._field(model, name, data[name])
            elif info.is_required():
                schema = _adapter(model, name).json_schema()
                message = f"is missing. Give {expected(schema)}."
                self.found.append(Problem("error", (*model.location, name), message))
                values[name] = INVALID
        section = model.model_construct(**values)
        self.found += section.broken_rules(check_host=self.check_host)
        return section

    def _field(self, model: type[Section], name: str, value: object) -> Any:
        """Return the validated value of one field, or `INVALID`."""
        inner = model.section_at(name)
        if inner is not None:
            may_be_null = type(None) in get_args(model.model_fields[name].annotation)
            if value is None and may_be_null:
                return None
            return self.section(inner, value)
        try:
            return _adapter(model, name).validate_python(value)
        except ValidationError as error:
            self.found += _refusals(model, name, value, error)
            return INVALID


def _refusals(
    model: type[Section], name: str, value: Any, error: ValidationError
) -> Iterator[Problem]:
    """Yield one problem for a field's bad value, or one for each bad item if it is a list.

    pydantic's own errors would repeat themselves, with one for each branch of a union.
    """
    schema = _adapter(model, name).json_schema()
    # Each bad value, by its path within the field: the index of an item, or nothing.
    bad_values: dict[tuple[int, ...], object] = {}
    for detail in error.errors():
        location = detail["loc"]
        if location and isinstance(location[0], int):
            bad_values[(location[0],)] = detail["input"]
    if bad_values:
        # If the list is optional, its schema is the first branch of a union with null.
        list_schema = schema["anyOf"][0] if "anyOf" in schema else schema
        schema = list_schema["items"]
    else:
        bad_values[()] = value
    for place, bad in bad_values.items():
        message = f"{shown(bad)} is not allowed. Write {expected(schema)}."
        yield Problem("error", (*model.location, name, *place), message)


@cache
def _adapter(model: type[Section], name: str) -> TypeAdapter[Any]:
    """Return a validator for one field of a model, with that field's constraints."""
    info = model.model_fields[name]
    annotation: Any = info.annotation
    for constraint in info.metadata:
        annotation = Annotated[annotation, constraint]
    return TypeAdapter(annotation)
