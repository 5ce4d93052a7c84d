"""The state of one live request."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from kvref.keys import Media, ReuseScope, TokenArray, encode
from kvref.table import BlockTable

RequestId = Hashable


@dataclass(slots=True, eq=False)
class Request:
    """Always `committed <= history <= reserved <= len(tokens)`."""

    id: RequestId
    tokens: TokenArray
    """The prompt, then what has been generated."""
    prompt_length: int
    scope: ReuseScope
    media: tuple[Media, ...]
    symbols: dict[int, int]
    table: BlockTable = field(init=False)
    committed: int = 0
    """How many tokens have been offered to the prefix tree."""
    history: int = 0
    """How many tokens have their KV."""
    reserved: int = 0
    """How many tokens have slots."""
    external: int = 0
    """How many tokens after `history` the connector has yet to load."""
    borrowed: int | None = None
    """The block in which the hit ended, while it is still shared and must not be written to."""
    commit_points: Sequence[int] = ()
    """The positions, ascending, at which a step must end so that a snapshot can be taken."""

    def key(self, length: int) -> bytearray:
        """What the prefix tree compares for the first `length` tokens."""
        symbols = {start: symbol for start, symbol in self.symbols.items() if start < length}
        return encode(self.tokens[:length], symbols)
