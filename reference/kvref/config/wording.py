"""Puts values and types into words, for error messages."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

_NOUNS = {
    "boolean": "true or false",
    "integer": "an integer",
    "null": "null",
    "number": "a number",
    "object": "a mapping",
    "string": "a string",
}
_BOUNDS = {"exclusiveMinimum": ">", "minimum": ">=", "exclusiveMaximum": "<", "maximum": "<="}


def shown(value: object) -> str:
    """Return a short text for a value, however large the value is."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, Mapping):
        return "a mapping"
    try:
        return reprlib.repr(value)
    except ValueError:
        return "a number too long to print"


def expected(schema: Mapping[str, Any]) -> str:
    """Return a phrase for what a field's JSON Schema accepts, such as "an integer >= 0"."""
    if "anyOf" in schema:
        return " or ".join(expected(choice) for choice in schema["anyOf"])
    if "const" in schema:
        return json.dumps(schema["const"])
    if "enum" in schema:
        return "one of " + ", ".join(json.dumps(value) for value in schema["enum"])
    if "pattern" in schema:
        return f"a string such as {json.dumps(schema['examples'][0])}"
    if schema["type"] == "array":
        noun = "a non-empty list" if "minItems" in schema else "a list"
        return f"{noun} (each {expected(schema['items'])})"
    if "minLength" in schema:
        return "a non-empty string"
    bounds = [f"{sign} {schema[key]:g}" for key, sign in _BOUNDS.items() if key in schema]
    return f"{_NOUNS[schema['type']]} {' and '.join(bounds)}".strip()
