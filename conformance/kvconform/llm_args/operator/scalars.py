"""Scalars as PyYAML's safe loader reads them, which is what servers use.

ruamel.yaml's own YAML 1.1 mode differs: there `y` is true, and `1e3` is a number.
"""

import re
from typing import Any

import yaml

from kvconform.llm_args.operator.findings import excerpt
from kvconform.llm_args.operator.nodes import Scalar

_STANDARD_TAG = "tag:yaml.org,2002:"
_LONGEST_NUMBER = 200
_LOADER: Any = yaml.SafeLoader("")
_KINDS = ("null", "bool", "int", "float", "timestamp", "str")
_PLACEHOLDER = re.compile(
    r"\$\{[^{}\n]{1,80}\}|\$\([^()\n]{1,80}\)|\$[A-Za-z_]\w{0,80}|\{\{[^{}\n]{1,80}\}\}"
)


def read_scalar(scalar: Scalar) -> object:
    """Raises ValueError, with a message for the user, where the loader would fail."""
    kind = _kind(scalar)
    if kind not in _KINDS:
        raise ValueError(f"The tag {excerpt(scalar.tag or '')} is not supported. Remove it.")
    try:
        if kind in ("int", "float") and len(scalar.text) > _LONGEST_NUMBER:
            raise OverflowError
        tag = _STANDARD_TAG + kind
        return _LOADER.yaml_constructors[tag](_LOADER, yaml.ScalarNode(tag, scalar.text))
    except (AttributeError, LookupError, OverflowError, ValueError):
        raise ValueError(
            f"YAML takes {excerpt(scalar.text)!r} for the type {kind}, but cannot read it as one. "
            "Correct it, or put it in quotes."
        ) from None


def is_true(scalar: Scalar) -> bool:
    try:
        return read_scalar(scalar) is True
    except ValueError:
        return False


def surprise_in(scalar: Scalar) -> str | None:
    """A warning if YAML 1.1 reads this number in base 8 or 60, and otherwise None."""
    if _kind(scalar) not in ("int", "float"):
        return None
    if ":" in scalar.text:
        base = "in base 60"
    elif _kind(scalar) == "int" and re.fullmatch(r"[-+]?0+[1-7][0-7]+", scalar.text):
        base = "as octal"
    else:
        return None
    return f"YAML 1.1 reads {scalar.text} {base}: {read_scalar(scalar)}. Write it in plain decimal."


def placeholder_in(text: str) -> str | None:
    """The first shell variable or template expression."""
    found = _PLACEHOLDER.search(text)
    return found[0] if found else None


def _kind(scalar: Scalar) -> str:
    if scalar.tag not in (None, "!"):
        return str(scalar.tag).removeprefix(_STANDARD_TAG)
    if scalar.style:
        return "str"
    tag = _LOADER.resolve(yaml.ScalarNode, scalar.text, (True, False))
    kind = str(tag).removeprefix(_STANDARD_TAG)
    # `<<` and `=` have tags of their own, which mean something only as keys.
    return kind if kind in _KINDS else "str"
