"""From a pydantic class to its manifest.

It goes by way of the JSON Schema, because the text of an annotation differs between Pythons.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from zlib import crc32

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from kvconform.llm_args.manifest.format import Manifest, Row, SectionRow, Trigger

Schema = dict[str, Any]

_TYPES = {"boolean": "bool", "integer": "int", "null": "none", "number": "float", "string": "str"}
_BOUNDS = (
    *("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
    *("pattern", "format"),
)
_COMPUTED = "<computed>"


def build(model: type[BaseModel], upstream: str | None = None) -> Manifest:
    schema = model.model_json_schema(schema_generator=_WithEveryDefault)
    walk = _Walk(schema.get("$defs", {}))
    walk.visit("", schema, required=True, above=())
    return Manifest(
        model=model.__name__,
        upstream=upstream,
        fields=sorted(walk.rows, key=lambda row: row.path),
        sections=sorted(walk.sections, key=lambda section: section.path),
    )


class _WithEveryDefault(GenerateJsonSchema):
    """Also records the defaults that pydantic leaves out of a schema, such as a factory's."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}

    def default_schema(self, schema: Any) -> Schema:
        default = schema.get("default", _COMPUTED)
        if "default_factory" in schema and not schema.get("default_factory_takes_data"):
            first, second = schema["default_factory"](), schema["default_factory"]()
            # A clock or a random id would make the manifest differ on every run.
            default = first if (first == second) is True else _COMPUTED
        if isinstance(default, set | frozenset):
            default = sorted(default, key=repr)
        settled: Any = {**schema, "default": default}
        return {"default": _COMPUTED, **super().default_schema(settled)}


@dataclass
class _Leaf:
    """The bounds and allowed values that `_Walk._type` collects for one field."""

    bounds: dict[str, Any] = field(default_factory=dict)
    allowed: list[Any] = field(default_factory=list)


@dataclass
class _Walk:
    definitions: dict[str, Schema]
    rows: list[Row] = field(default_factory=list)
    sections: list[SectionRow] = field(default_factory=list)

    def visit(self, path: str, schema: Schema, *, required: bool, above: tuple[int, ...]) -> None:
        """Add the rows for `schema` and for all that it contains.

        `above` has the `id` of each enclosing model's schema, so that a recursive model ends.
        """
        choices = list(self._choices(schema))
        models = [c for c in choices if "properties" in c and id(c) not in above]
        nulls = [choice for choice in choices if choice.get("type") == "null"]
        for model in models:
            place = path if len(models) == 1 else f"{path}<{model.get('title', '')}>"
            self._section(place, model, schema, required, bool(nulls), (*above, id(model)))
        if models and len(models) + len(nulls) == len(choices):
            return
        leaf = _Leaf()
        self.rows.append(
            Row(
                path=path,
                type=self._type(schema, leaf, ""),
                required=required,
                default=schema.get("default"),
                bounds=leaf.bounds,
                added_bounds=bool(schema.get("x-added-bounds")),
                allowed_values=leaf.allowed,
                status=_status(schema),
                former_names=sorted(schema.get("x-former-names", [])),
            )
        )
        members = [
            (step, member)
            for choice in choices
            for step, member in _members(choice)
            if any("properties" in c and id(c) not in above for c in self._choices(member))
        ]
        for step, member in members:
            self.visit(path + step, member, required=False, above=above)

    def _section(
        self,
        path: str,
        model: Schema,
        use: Schema,
        required: bool,
        nullable: bool,
        above: tuple[int, ...],
    ) -> None:
        retired = [name for name, child in model["properties"].items() if child.get("not") == {}]
        rules = {_digest(rule): rule for rule in model.get("allOf", [])}
        self.sections.append(
            SectionRow(
                path=path,
                required=required,
                nullable=nullable,
                accepts_unknown_keys=model.get("additionalProperties") is not False,
                status=_status(use),
                retired_keys=sorted(retired),
                rules={digest: _message(rule) for digest, rule in rules.items()},
                triggers={
                    digest: list(_triggers(rule.get("not"), path)) for digest, rule in rules.items()
                },
            )
        )
        # A default instance overrides the defaults of its class.
        preset = use["default"] if isinstance(use.get("default"), dict) else {}
        for name, child in model["properties"].items():
            if name not in retired:
                self.visit(
                    f"{path}.{name}".removeprefix("."),
                    {**child, "default": preset[name]} if name in preset else child,
                    required=name in model.get("required", ()),
                    above=above,
                )

    def _choices(self, schema: Schema) -> Iterator[Schema]:
        if "$ref" in schema:
            yield from self._choices(self.definitions[schema["$ref"].rpartition("/")[2]])
        elif branches := schema.get("anyOf") or schema.get("oneOf"):
            for branch in branches:
                yield from self._choices(branch)
        elif "properties" not in schema and len(schema.get("allOf", ())) == 1:
            yield from self._choices(schema["allOf"][0])  # How older pydantic wraps a reference.
        else:
            yield schema

    def _type(self, schema: Schema, leaf: _Leaf, prefix: str, above: tuple[int, ...] = ()) -> str:
        names = set()
        for choice in self._choices(schema):
            if "const" in choice or "enum" in choice:
                values = choice.get("enum") or [choice.get("const")]
                leaf.allowed += [value for value in values if value is not None]
                names |= {"none" if value is None else "literal" for value in values}
                continue
            name = _TYPES.get(choice.get("type", ""), "object" if "properties" in choice else "any")
            for key in (key for key in _BOUNDS if key in choice):
                is_taken = prefix + key in leaf.bounds
                label = f"{prefix}{name}.{key}" if is_taken else prefix + key
                leaf.bounds[label] = _plain(choice[key])
            if name == "any" and "type" in choice and id(choice) not in above:
                inner = {"anyOf": [member for _, member in _members(choice)] or [{}]}
                members = self._type(inner, leaf, f"{prefix}items.", (*above, id(choice)))
                name = f"{'list' if choice['type'] == 'array' else 'dict'}[{members}]"
            names.add(name)
        return "|".join(sorted(names, key=lambda name: (name == "none", name)))


def _members(collection: Schema) -> Iterator[tuple[str, Schema]]:
    for index, member in enumerate(collection.get("prefixItems", ())):
        yield f"[{index}]", member
    for step, key in (("[]", "items"), (".*", "additionalProperties")):
        if isinstance(collection.get(key), dict):
            yield step, collection[key]


def _plain(limit: Any) -> Any:
    """Versions of pydantic differ on whether a bound is 1 or 1.0."""
    return int(limit) if isinstance(limit, float) and limit.is_integer() else limit


def _status(schema: Schema) -> str:
    # TensorRT-LLM's own fields carry a plain `status`.
    implied = "deprecated" if schema.get("deprecated") else "stable"
    return str(schema.get("x-status") or schema.get("status") or implied)


def _condition(rule: Schema) -> str:
    return json.dumps({k: v for k, v in rule.items() if k != "errorMessage"}, sort_keys=True)


def _digest(rule: Schema) -> str:
    return f"{crc32(_condition(rule).encode()):08x}"


def _message(rule: Schema) -> str:
    return str(rule.get("errorMessage", _condition(rule)))


def _triggers(forbidden: object, section: str) -> Iterator[Trigger]:
    """Yield keys without which the mapping at `section` cannot match the schema `forbidden`."""
    if not isinstance(forbidden, dict):
        return
    for part in forbidden.get("allOf", ()):
        yield from _triggers(part, section)
    for name in forbidden.get("required", ()):
        path = f"{section}.{name}".removeprefix(".")
        value = forbidden.get("properties", {}).get(name)
        yield Trigger(path, value.get("enum") if isinstance(value, dict) else None)
        yield from _triggers(value, path)
