"""Checks of a caller's arguments, which raise kvref's errors in place of Python's."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from kvref.errors import InvalidRequestError, KVCacheError


def integer(what: str, value: object, error: type[KVCacheError] = InvalidRequestError) -> int:
    """NumPy's integers become plain ones. A bool is not taken for a number."""
    if type(value) is int:
        return value
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise error(f"{what} must be an integer, not {value!r}")
    return int(value)


def integer_below(what: str, value: object, limit: int) -> int:
    number = value if type(value) is int else integer(what, value)
    if not 0 <= number < limit:
        raise InvalidRequestError(f"{what} must be from 0 to {limit - 1}, not {number}")
    return number


def instance(what: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise InvalidRequestError(f"{what} must be a {kind.__name__}, not {value!r}")


def conversation_id(value: object) -> str:
    if not isinstance(value, str):
        raise InvalidRequestError(f"a conversation id must be a string, not {value!r}")
    return value.strip()


def token_counts(wanted: Mapping[Any, int]) -> list[int]:
    """How many tokens each request wants, in the order of the requests."""
    instance("the wanted tokens", wanted, Mapping)
    counts = list(wanted.values())
    if set(map(type, counts)) - {int}:
        counts = [integer("a count of tokens", count) for count in counts]
    if min(counts, default=1) < 1:
        raise InvalidRequestError(f"token counts must be positive integers: {dict(wanted)}")
    return counts
