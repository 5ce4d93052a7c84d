"""The state of one live request."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from kvref.errors import InvalidRequestError, RequestTooLongError
from kvref.keys import Media, ReuseScope, SharedScope, TokenArray, block_hash, encode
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
    shared_scope: SharedScope
    """What the hashes of its blocks begin with."""
    media: tuple[Media, ...]
    expected_prompt_length: int
    """Blocks allocated from this position on count as generation, not as misses."""
    prefill_only: bool
    max_length: int
    priority: int
    table: BlockTable = field(init=False)
    symbols: dict[int, int] = field(default_factory=dict)
    committed: int = 0
    """How many tokens have been offered to the prefix tree."""
    history: int = 0
    """How many tokens have their KV."""
    reserved: int = 0
    """How many tokens have slots."""
    external: int = 0
    """How many tokens after `history` the connector has yet to load."""
    drafts: int = 0
    """How many of the last tokens may yet be rejected."""
    resident: bool = True
    """False while some of its pages may lie in a lower tier."""
    borrowed: int | None = None
    """The block in which a hit or a fork ended, while it is shared and must not be written to."""
    commit_points: Sequence[int] = ()
    """The positions, ascending, at which a step must end so that a snapshot can be taken."""
    conversation: str | None = None
    """The conversation whose active turn this is."""
    pending: list[tuple[int, dict[str, int]]] = field(default_factory=list)
    totals: dict[str, int] = field(default_factory=dict)
    _hashes: list[int] = field(default_factory=list)

    @property
    def settled(self) -> int:
        """How many tokens have their KV and can no longer be rewound."""
        return min(self.history, len(self.tokens) - self.drafts)

    def check_is_between_steps(self) -> None:
        if self.reserved > self.history:
            raise InvalidRequestError(f"request {self.id!r} has a step or a load under way")

    def check_can_generate(self, count: int) -> None:
        if self.reserved < self.prompt_length or self.drafts:
            raise InvalidRequestError(f"request {self.id!r} has a prompt or drafts to finish")
        if self.prefill_only:
            raise InvalidRequestError(f"request {self.id!r} was admitted as prefill_only")
        self.check_length(len(self.tokens) + count)

    def check_length(self, length: int) -> None:
        if length > (limit := self.max_length):
            raise RequestTooLongError(
                f"request {self.id!r} would have {length} tokens, and max_seq_len is {limit}"
            )

    def block_hashes(self, length: int, size: int, first: int = 0) -> list[int]:
        """A chained hash for each block from `first` on, whole or partial, of `length` tokens."""
        hashes, tail = self._hashes, list[int]()
        for start in range(min(len(hashes), length // size) * size, length, size):
            tokens = self.tokens[start : min(start + size, length)]
            parent = hashes[start // size - 1] if start else self.shared_scope
            digest = block_hash(parent, tokens, start, self.media)
            (hashes if len(tokens) == size else tail).append(digest)
        return hashes[first : length // size] + tail

    def move_to(self, shared_scope: SharedScope) -> None:
        """Its adapter may have another name now, so its blocks are hashed again."""
        self.shared_scope = shared_scope
        self._hashes = []

    def key(self, length: int, start: int = 0) -> memoryview:
        """What the prefix tree compares for the tokens at `[start, length)`."""
        return encode(self.tokens, length, self.symbols, start)
