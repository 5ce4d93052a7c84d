"""What identifies a prefix: its scope, its tokens and the media behind them."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from hashlib import sha256
from itertools import count
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvref.arguments import integer
from kvref.errors import InvalidRequestError

TokenArray: TypeAlias = "array[int]"
Tokens: TypeAlias = Iterable[int] | NDArray[np.integer[Any]]

TOKEN_BYTES = 4
TOKEN_LIMIT = 2**31
"""Token ids lie below this. In a key, the numbers from here up are symbols for media."""
_FEW_TOKENS = 32
"""On fewer tokens than this, a call of NumPy takes longer than a loop."""


class ReuseScope(NamedTuple):
    """A LoRA id and a cache salt. Requests share KV only if both are equal, and `None` is not 0."""

    lora_id: int | None = None
    salt: int | str | None = None


NO_SCOPE = ReuseScope()


class SharedScope(NamedTuple):
    """A scope as other processes know it: by its adapter's name, and not by its LoRA id."""

    lora_name: int | str | None
    salt: int | str | None


@dataclass(frozen=True)
class Media:
    """An image or the like, named by its digest, for the placeholder tokens at `[start, stop)`."""

    start: int
    stop: int
    digest: bytes

    def __post_init__(self) -> None:
        if not 0 <= integer("Media.start", self.start) < integer("Media.stop", self.stop):
            raise InvalidRequestError(f"media must span 0 <= start < stop: {self}")
        if not isinstance(self.digest, bytes):
            raise InvalidRequestError(
                f"Media.digest must be bytes, such as a SHA-256 of the content, "
                f"not a {type(self.digest).__name__}"
            )


# The functions below rebuild a caller's values from plain ints, strings and bytes, before those
# reach a key or a hash. Values of other types may be equal though they mean different things, as
# True and 1 are, or may print alike though they differ, as tensors do.


def key_part(what: str, value: object) -> int | str | None:
    """Return a salt or an adapter's name as a plain value. `what` names it in an error."""
    if value is None:
        return None
    if isinstance(value, str):
        # Unlike `str(value)`, this ignores the `__str__` of a subclass, such as an enum.
        return str.__str__(value)
    if isinstance(value, Integral):
        return integer(what, value)
    raise InvalidRequestError(f"{what} must be a string, an integer or None, not {value!r}")


def checked_scope(scope: ReuseScope | None) -> ReuseScope:
    if scope is None:
        return NO_SCOPE
    if not isinstance(scope, ReuseScope):
        raise InvalidRequestError(f"a scope must be a ReuseScope or None, not {scope!r}")
    lora_id = None if scope.lora_id is None else integer("a LoRA id", scope.lora_id)
    return ReuseScope(lora_id, key_part("a salt", scope.salt))


def checked_media(media: Iterable[Media]) -> tuple[Media, ...]:
    if not isinstance(media, Iterable):
        raise InvalidRequestError(f"media must be a list of Media, not {media!r}")
    items = []
    for item in media:
        if not isinstance(item, Media):
            raise InvalidRequestError(f"media must be a list of Media, and has {item!r}")
        plain_digest = memoryview(item.digest).tobytes()
        items.append(Media(int(item.start), int(item.stop), plain_digest))
    return tuple(items)


def token_array(tokens: Tokens) -> TokenArray:
    """Return a copy of a caller's tokens, or raise unless all are integers in `[0, 2**31)`."""
    ids = array("I")
    try:
        if isinstance(tokens, list):
            ids.fromlist(tokens)  # It raises unless each is an integer in [0, 2**32).
        elif isinstance(tokens, (array, np.ndarray)):
            _extend_from_array(ids, np.asarray(tokens))
        else:
            ids.fromlist(list(tokens))
        if ids and _largest(ids) >= TOKEN_LIMIT:
            raise OverflowError("one is too large")
    except (TypeError, OverflowError) as error:
        raise InvalidRequestError(f"tokens must be integers in [0, 2**31): {error}") from None
    return ids


def _extend_from_array(ids: TokenArray, given: NDArray[Any]) -> None:
    if given.ndim != 1 or given.dtype.kind not in "iu":
        ids.fromlist(list(given))
        return
    # The cast wraps around in silence, so the range is checked before it.
    if len(given) and given.min() < 0:
        raise OverflowError("one is negative")
    if len(given) and given.max() >= TOKEN_LIMIT:
        raise OverflowError("one is too large")
    ids.frombytes(np.ascontiguousarray(given, np.uint32).view(np.uint8).data)


def _largest(ids: TokenArray) -> int:
    if len(ids) < _FEW_TOKENS:
        return max(ids)
    return ids[np.frombuffer(ids, np.uint32).argmax()]


def encode(tokens: TokenArray, stop: int, symbols: Mapping[int, int], start: int = 0) -> memoryview:
    """Return the prefix tree's key for the tokens at `[start, stop)`, as bytes.

    At each position in `symbols`, where media begins, the symbol replaces the token.
    No caller may keep the result, because `tokens` cannot grow while there is a view of it.
    """
    if not symbols:
        return memoryview(tokens)[start:stop].cast("B")
    # Slicing the array copies it, so the caller's tokens are not overwritten.
    key = memoryview(tokens[start:stop])
    for position, symbol in symbols.items():
        if start <= position < stop:
            key[position - start] = symbol
    return key.cast("B")


Root = tuple[ReuseScope, bytes]
"""What all the prefixes in one tree have in common: a scope, and any tokens before their keys."""


def root_of(
    scope: ReuseScope, tokens: TokenArray, symbols: Mapping[int, int], lookahead: int
) -> Root:
    """Return the root of the tree that holds prefixes of these tokens.

    With a draft model each position is keyed by the next token. The first token is then in no key,
    so it is part of the root.
    """
    before_keys = bytes(encode(tokens, lookahead, symbols)) if lookahead else b""
    return scope, before_keys


class MediaSymbols:
    """Gives each piece of media a number, its *symbol*, which the prefix tree compares as a token.

    Beyond `capacity` symbols, the least recently used is forgotten. No number is given out twice,
    so forgetting one can lose a hit, but can never cause a wrong one.
    """

    _NEVER_CACHED = TOKEN_LIMIT
    """Stands for unknown media in a probe. No key in the tree contains it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._symbols: OrderedDict[object, int] = OrderedDict()
        self._unused = count(self._NEVER_CACHED + 1)

    def find(self, tokens: TokenArray, media: Iterable[Media]) -> dict[int, int]:
        """Return the symbol for each position at which media begins, without adding any."""
        names = self._names(tokens, media)
        return {start: self._symbols.get(name, self._NEVER_CACHED) for start, name in names.items()}

    def intern(self, tokens: TokenArray, media: Iterable[Media]) -> dict[int, int]:
        """Return the symbol for each position at which media begins, adding those that are new."""
        symbols = {}
        for start, name in self._names(tokens, media).items():
            if name in self._symbols:
                self._symbols.move_to_end(name)
            else:
                self._symbols[name] = next(self._unused)
            symbols[start] = self._symbols[name]
        while len(self._symbols) > self._capacity:
            self._symbols.popitem(last=False)
        return symbols

    @staticmethod
    def _names(tokens: TokenArray, media: Iterable[Media]) -> dict[int, object]:
        """Return what identifies each piece of media that begins within `tokens`, by its start.

        That includes its first token, since the symbol takes that token's place in the key.
        """
        names: dict[int, object] = {}
        for item in media:
            if item.start in names:
                raise InvalidRequestError(f"two pieces of media begin at position {item.start}")
            if item.start < len(tokens):
                names[item.start] = (item.digest, item.stop - item.start, tokens[item.start])
        return names


def block_hash(
    parent: int | SharedScope, tokens: TokenArray, start: int, media: Iterable[Media]
) -> int:
    """Return the hash by which events and connectors name a block. It is the same in any process.

    `tokens` are the block's own, and begin at position `start`. `parent` is the hash of the block
    before, or the scope for the first block.

    The text that is hashed is part of the folder store's format, and must not change.
    """
    if isinstance(parent, SharedScope):
        parent_text = f"ReuseScope(lora_id={parent.lora_name!r}, salt={parent.salt!r})"
    else:
        parent_text = str(parent)
    media_starting_here = [item for item in media if start <= item.start < start + len(tokens)]
    text = f"({parent_text}, {media_starting_here!r}, {tokens.tolist()})"
    return int.from_bytes(sha256(text.encode()).digest(), "little")
