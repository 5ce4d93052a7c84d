"""Tests of whether an answer has the protocol's form."""

import reprlib
from collections.abc import Sequence

import numpy as np

from kvconform.engine.errors import Violation

_repr = reprlib.Repr()
_repr.maxother = 200
brief = _repr.repr


def is_count(value: object) -> bool:
    if type(value) is int:
        return value >= 0
    return isinstance(value, np.integer) and int(value) >= 0


def is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, (list, tuple, Sequence)) and all(
        isinstance(item, kind) for item in value
    )


def require_form(holds: bool, call: str, expected: str, found: object) -> None:
    if not holds:
        message = f"{call} gave a malformed answer"
        raise Violation("CALL-2", message, expected=expected, found=brief(found))
