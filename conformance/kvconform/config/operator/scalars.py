"""Scalars as PyYAML's safe loader reads them, which is what servers use.

ruamel.yaml's own YAML 1.1 mode differs: there `y` is true, and `1e3` is a number.
"""

import datetime
import re
from collections.abc import Callable

from kvconform.config.operator.findings import excerpt
from kvconform.config.operator.nodes import Scalar

_STANDARD_TAG = "tag:yaml.org,2002:"
_LONGEST_NUMBER = 200
_BOOLEANS = {"yes": True, "true": True, "on": True, "no": False, "false": False, "off": False}

_PLAIN_FORMS = {
    "null": r"~|null|Null|NULL|",
    "bool": "|".join(f"{word}|{word.title()}|{word.upper()}" for word in _BOOLEANS),
    "int": r"[-+]?(0b[01_]+|0[0-7_]*|0x[0-9a-fA-F_]+|[1-9][0-9_]*(:[0-5]?[0-9])*)",
    "float": r"([-+]?[0-9][0-9_]*\.|\.[0-9])[0-9_]*([eE][-+][0-9]+)?"
    r"|[-+]?[0-9][0-9_]*(:[0-5]?[0-9])+\.[0-9_]*|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "timestamp": r"[0-9]{4}-[0-9]{2}-[0-9]{2}|[0-9]{4}(-[0-9]{1,2}){2}([Tt]|[ \t]+)[0-9]{1,2}"
    r"(:[0-9]{2}){2}(\.[0-9]*)?([ \t]*(Z|[-+][0-9]{1,2}(:[0-9]{2})?))?",
}
_PLACEHOLDER = re.compile(
    r"\$\{[^{}\n]{1,80}\}|\$\([^()\n]{1,80}\)|\$[A-Za-z_]\w{0,80}|\{\{[^{}\n]{1,80}\}\}"
)


def read_scalar(scalar: Scalar) -> object:
    """Raises ValueError, with a message for the user, where the loader would fail."""
    kind = _kind(scalar)
    if kind not in _READERS:
        raise ValueError(f"The tag {excerpt(scalar.tag or '')} is not supported. Remove it.")
    try:
        return _READERS[kind](scalar.text)
    except (KeyError, OverflowError, ValueError):
        raise ValueError(
            f"YAML takes {excerpt(scalar.text)!r} for the type {kind}, but cannot read it as one. "
            "Correct it, or put it in quotes."
        ) from None


def surprise_in(scalar: Scalar) -> str | None:
    """Says so if a readable number is not the one that it looks like."""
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
    kinds = (kind for kind, form in _PLAIN_FORMS.items() if re.fullmatch(form, scalar.text))
    return next(kinds, "str")


def _signed(text: str) -> tuple[int, str]:
    if len(text) > _LONGEST_NUMBER:
        raise ValueError(text)
    digits = text.replace("_", "").lower()
    return -1 if digits.startswith("-") else 1, digits.lstrip("+-")


def _integer(text: str) -> int:
    sign, digits = _signed(text)
    if digits.startswith("0"):
        return sign * int(digits, {"0b": 2, "0x": 16}.get(digits[:2], 8))
    total = 0
    for part in digits.split(":"):
        total = total * 60 + int(part)
    return sign * total


def _real(text: str) -> float:
    sign, digits = _signed(text)
    total = 0.0
    for part in digits.split(":"):
        total = total * 60 + float(part[1:] if part in (".inf", ".nan") else part)
    return sign * total


def _date(text: str) -> datetime.date:
    # No field takes a date, so the time of day cannot change a verdict.
    year, month, day = re.split(r"\D", text)[:3]
    return datetime.date(int(year), int(month), int(day))


_READERS: dict[str, Callable[[str], object]] = {
    "null": lambda text: None,
    "bool": lambda text: _BOOLEANS[text.lower()],
    "int": _integer,
    "float": _real,
    "timestamp": _date,
    "str": str,
}
