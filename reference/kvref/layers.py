"""Layer kinds. Each is one rule: which earlier positions does the next token need?

Matching, freeing and committing all follow from that rule.
"""

from dataclasses import dataclass, field
from typing import ClassVar

from kvref.arguments import integer
from kvref.errors import InvalidSetupError


def _keep_as_integers(value: object, *fields: str) -> None:
    """Check that these fields of a frozen dataclass are integers, and store them as plain ints.

    The folder connector names a model's directory by the `repr` of its layers. A NumPy integer has
    another `repr` than an equal int, so it would lead to another directory.
    """
    for name in fields:
        number = integer(f"{type(value).__name__}.{name}", getattr(value, name), InvalidSetupError)
        object.__setattr__(value, name, number)


@dataclass(frozen=True)
class Kind:
    """The base of the layer kinds. Layers of equal kind form a group, and share a block table."""

    is_recurrent: ClassVar[bool] = False
    """Whether a page holds one state that sums up all tokens so far, and not an entry for each.

    A hit can then end only at exactly the state's position, and a step writes only the page of its
    last token.
    """

    is_cached: ClassVar[bool] = True
    """Whether its pages enter the prefix tree, and a hit needs them."""

    def unread(self, position: int) -> range:
        """Return the earlier positions that no token from `position` on will read."""
        return range(position, position)

    def earliest_resume(self, end: int) -> int:
        """Return the earliest position at which a hit on a prefix committed at `end` must work.

        An identical prompt must compute its last token again, so it resumes one before the end.
        """
        return end - 1

    def slots_per_page(self, tokens_per_block: int) -> int:
        """Return how many entries a page stores for one block of tokens."""
        return tokens_per_block


@dataclass(frozen=True)
class FullAttention(Kind):
    """Reads every earlier position."""


@dataclass(frozen=True)
class Compressed(Kind):
    """Reads every earlier position, and stores one entry for each `ratio` of them."""

    ratio: int

    def __post_init__(self) -> None:
        _keep_as_integers(self, "ratio")

    def slots_per_page(self, tokens_per_block: int) -> int:
        if self.ratio < 1 or tokens_per_block % self.ratio:
            raise InvalidSetupError(f"{self} does not divide a block of {tokens_per_block} tokens")
        return tokens_per_block // self.ratio


@dataclass(frozen=True)
class SlidingWindow(Kind):
    """Reads the first `sinks` positions and the last `window`, its own included."""

    window: int
    sinks: int = 0

    def __post_init__(self) -> None:
        _keep_as_integers(self, "window", "sinks")
        if self.window < 1 or self.sinks < 0:
            raise InvalidSetupError(f"a window needs 1 token or more, and sinks >= 0: {self}")

    def unread(self, position: int) -> range:
        return range(min(self.sinks, position), position + 1 - self.window)


@dataclass(frozen=True)
class UncachedWindow(SlidingWindow):
    """A window that begins afresh at a request's hit, such as the state of a compressor.

    Its KV is never reused. In a model that has such a layer, hits end only on block boundaries.
    """

    is_cached = False


@dataclass(frozen=True)
class Recurrent(Kind):
    """Reads the state after the previous token. A step stores the state after its last token."""

    is_recurrent = True

    def unread(self, position: int) -> range:
        return range(position - 1)

    def earliest_resume(self, end: int) -> int:
        return end

    def slots_per_page(self, tokens_per_block: int) -> int:
        return 1


@dataclass(frozen=True)
class Layer:
    """One layer of the model: its kind, and the shape of what it stores in a slot."""

    kind: Kind = FullAttention()
    heads: int = 1
    head_dim: int = 64
    planes: int = 2
    """How many tensors a slot has: 2 for keys and values, 1 for keys alone or for a state."""
    # The next two fields are left out of the `repr`, which names the folder store's directories.
    tokens_per_block: int | None = field(default=None, repr=False)
    """The block size of the layer's kernel, if smaller. A page is then a run of such blocks."""
    is_draft: bool = field(default=False, repr=False)
    """Whether the layer is a draft model's, whose KV at a position depends on the next token."""

    def __post_init__(self) -> None:
        if not isinstance(self.kind, Kind):
            raise InvalidSetupError(f"{self.kind!r} is no layer kind, such as FullAttention()")
        _keep_as_integers(self, "heads", "head_dim", "planes")
        if min(self.heads, self.head_dim, self.planes) < 1:
            raise InvalidSetupError(f"heads, head_dim and planes must be at least 1: {self}")
        if self.tokens_per_block is not None:
            _keep_as_integers(self, "tokens_per_block")

    @property
    def elements_per_slot(self) -> int:
        return self.planes * self.heads * self.head_dim
