"""The state of one live request."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from kvref.errors import InvalidRequestError, RequestTooLongError
from kvref.keys import Media, ReuseScope, Root, SharedScope, TokenArray, block_hash, encode, root_of
from kvref.retention import RetentionRange
from kvref.table import BlockTable

RequestId = Hashable


@dataclass(slots=True, eq=False)
class Request:
    """A request's tokens and pages, and how far it has got with them.

    A token is first reserved, then computed, and then committed to the prefix tree. So it always
    holds that `committed <= history <= reserved <= len(tokens)`.
    """

    id: RequestId
    tokens: TokenArray
    """The prompt, followed by the generated tokens and any drafts."""
    prompt_length: int
    scope: ReuseScope
    shared_scope: SharedScope
    """The scope as other processes know it. The chain of block hashes starts from it."""
    media: tuple[Media, ...]
    expected_prompt_length: int
    """In the statistics, blocks allocated from this position on are generation, not misses."""
    prefill_only: bool
    """Whether the engine has promised that the request ends with its prompt."""
    max_length: int
    priority: int
    """From 0 to 100. The pages of requests with a lower priority are evicted first."""
    retention: Sequence[RetentionRange] = ()
    """Other priorities for ranges of its tokens, in their order."""
    lookahead: int = 0
    """On how many later tokens a position's KV depends: 1 beside a draft model, or else 0."""
    table: BlockTable = field(init=False)
    symbols: dict[int, int] = field(default_factory=dict)
    """For each position at which media begins, the number that stands for it in the prefix tree."""
    committed: int = 0
    """How many tokens have been offered to the prefix tree."""
    history: int = 0
    """How many tokens have their KV."""
    reserved: int = 0
    """How many tokens have slots."""
    external: int = 0
    """How many tokens after `history` the connector has yet to load."""
    drafts: int = 0
    """How many of the last tokens are drafts, which may yet be rejected."""
    resident: bool = True
    """Whether all the request's pages are known to be on the device, and none in a lower tier."""
    borrowed: int | None = None
    """The index of a partly filled block that the request shares after a hit or a fork, if any.

    The request must copy that block, or take it over, before it writes to it.
    """
    commit_points: Sequence[int] = ()
    """The positions, ascending, at which a step must end so that a snapshot can be taken."""
    conversation: str | None = None
    """The id of the conversation whose active turn this request is, if any."""
    pending: list[tuple[int, dict[str, int]]] = field(default_factory=list)
    """Statistics not yet published, each with the `history` that the request must reach first."""
    totals: dict[str, int] = field(default_factory=dict)
    """The request's published statistics, by the names of the fields of `Stats`."""
    _hashes: list[int] = field(default_factory=list)
    """The hashes of the leading whole blocks, as far as `block_hashes` has computed them."""

    @property
    def settled(self) -> int:
        """How many tokens have their KV and can no longer be rewound."""
        return min(self.history, len(self.tokens) - self.drafts)

    @property
    def keyed(self) -> int:
        """How many positions have a key: all the tokens that their KV depends on are final."""
        return len(self.tokens) - self.drafts - self.lookahead

    @property
    def root(self) -> Root:
        """Names the prefix tree in which the request's keys lie."""
        return root_of(self.scope, self.tokens, self.symbols, self.lookahead)

    def check_is_between_steps(self) -> None:
        if self.reserved > self.history:
            raise InvalidRequestError(f"request {self.id!r} has a step or a load under way")

    def check_can_generate(self, count: int) -> None:
        """Raise unless `count` generated or draft tokens may be added to the request now."""
        if self.reserved < self.prompt_length or self.drafts:
            raise InvalidRequestError(f"request {self.id!r} has a prompt or drafts to finish")
        if self.prefill_only:
            raise InvalidRequestError(f"request {self.id!r} was admitted as prefill_only")
        self.check_length(len(self.tokens) + count)

    def check_length(self, length: int) -> None:
        limit = self.max_length
        if length > limit:
            raise RequestTooLongError(
                f"request {self.id!r} would have {length} tokens, and max_seq_len is {limit}"
            )

    def block_hashes(self, length: int, size: int, first: int = 0) -> list[int]:
        """Return the chained hashes of the first `length` tokens, from block `first` on.

        Blocks have `size` tokens, and the last may be partly filled. The hashes of whole blocks
        are remembered, so `length` must not exceed `keyed`.
        """
        hashes = self._hashes
        whole_blocks = length // size
        hashed_blocks = min(len(hashes), whole_blocks)
        tail_hash = []
        for start in range(hashed_blocks * size, length, size):
            stop = min(start + size, length)
            tokens = self.tokens[start : stop + self.lookahead]
            parent = hashes[start // size - 1] if start else self.shared_scope
            digest = block_hash(parent, tokens, start, self.media)
            if stop - start == size:
                hashes.append(digest)
            else:
                tail_hash.append(digest)
        return hashes[first:whole_blocks] + tail_hash

    def set_shared_scope(self, shared_scope: SharedScope) -> None:
        """Replace the shared scope, as new weights may rename an adapter, and forget old hashes."""
        self.shared_scope = shared_scope
        self._hashes = []

    def key(self, length: int, start: int = 0) -> memoryview:
        """Return the prefix tree's key for the positions `[start, length)`. It must not be kept.

        Each position is keyed by the last token on which its KV depends.
        """
        return encode(self.tokens, length + self.lookahead, self.symbols, start + self.lookahead)
