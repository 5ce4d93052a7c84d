"""Finds every problem of a document at once. A model stops at the first stage that fails."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, get_args

from pydantic import TypeAdapter, ValidationError

from kvref.config.conditions import INVALID
from kvref.config.models import LlmArgs
from kvref.config.problem import Problem
from kvref.config.section import QUIET, Section, refuse_errors
from kvref.config.wording import expected, shown


def problems(
    document: Mapping[Any, Any], *, allow_unknown: bool = False, check_host: bool = True
) -> list[Problem]:
    """The errors and warnings of `llm_args`. A rule is judged if the fields it reads are valid.

    `allow_unknown` makes warnings of unknown keys, but not of renamed or removed ones.
    `check_host=False` leaves out what depends on this machine: whether a directory exists.
    """
    walk = _Walk(allow_unknown, check_host)
    walk.section(LlmArgs, document)
    return walk.found


def parse(document: Mapping[Any, Any]) -> tuple[LlmArgs, list[Problem]]:
    """The settings and their warnings. Raises a `ValueError` that lists every error."""
    found = problems(document)
    refuse_errors(found)
    return LlmArgs.model_validate(document, context=QUIET), found


@dataclass
class _Walk:
    allow_unknown: bool
    check_host: bool
    found: list[Problem] = field(default_factory=list)

    def section(self, model: type[Section], data: object) -> Any:
        if isinstance(data, model):
            return data
        if not isinstance(data, Mapping):
            message = f"{shown(data)} is not allowed. Write a mapping of settings, or delete it."
            self.found.append(Problem("error", model.location, message))
            return INVALID
        self.found += model.stray_keys(data, allow_unknown=self.allow_unknown)
        values = {}
        for name, info in model.model_fields.items():
            if name in data:
                values[name] = self._field(model, name, data[name])
            elif info.is_required():
                message = f"is missing. Give {expected(_adapter(model, name).json_schema())}."
                self.found.append(Problem("error", (*model.location, name), message))
                values[name] = INVALID
        section = model.model_construct(**values)
        self.found += section.broken_rules(check_host=self.check_host)
        return section

    def _field(self, model: type[Section], name: str, value: object) -> Any:
        annotation = model.model_fields[name].annotation
        choices = get_args(annotation) or (annotation,)
        for choice in choices:
            if choice in Section.__subclasses__():
                is_off = value is None and type(None) in choices
                return None if is_off else self.section(choice, value)
        try:
            return _adapter(model, name).validate_python(value)
        except ValidationError as error:
            self.found += _refusals(model, name, value, error)
            return INVALID


def _refusals(
    model: type[Section], name: str, value: Any, error: ValidationError
) -> Iterator[Problem]:
    """One problem for each bad value, where pydantic has one for each branch of a union."""
    schema = _adapter(model, name).json_schema()
    places = [(detail["loc"][:1], detail["input"]) for detail in error.errors()]
    items = {place: item for place, item in places if place and isinstance(place[0], int)}
    if items:
        schema = schema.get("anyOf", [schema])[0]["items"]
    for place, bad in (items or {(): value}).items():
        message = f"{shown(bad)} is not allowed. Write {expected(schema)}."
        yield Problem("error", (*model.location, name, *place), message)


@cache
def _adapter(model: type[Section], name: str) -> TypeAdapter[Any]:
    info = model.model_fields[name]
    annotation: Any = info.annotation
    for constraint in info.metadata:
        annotation = Annotated[annotation, constraint]
    return TypeAdapter(annotation)
