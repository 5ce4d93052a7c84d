"""Layer kinds. Each is one rule: which earlier positions does the next token need?

Matching, freeing and committing all follow from that rule.
"""

from dataclasses import dataclass
from typing import ClassVar

from kvref.errors import InvalidSetupError


@dataclass(frozen=True)
class Kind:
    """Layers of equal kind form a group, and share a block table."""

    folds: ClassVar[bool] = False
    """Whether a page sums up its tokens, and so serves their exact end and no shorter prefix."""

    def unread(self, position: int) -> range:
        """The earlier positions that no token from `position` on will read."""
        return range(position, position)

    def written(self, start: int, stop: int) -> range:
        """The positions whose slots a step over `[start, stop)` writes."""
        return range(start, stop)

    def earliest_resume(self, end: int) -> int:
        """The earliest position from which a minimum snapshot at `end` lets a request go on.

        An identical prompt must compute its last token again, so it resumes one before the end.
        """
        return end - 1

    def slots_per_page(self, tokens_per_block: int) -> int:
        return tokens_per_block


@dataclass(frozen=True)
class FullAttention(Kind):
    """Reads every earlier position."""


@dataclass(frozen=True)
class Layer:
    """One layer of the model: its kind, and the shape of what it stores in a slot."""

    kind: Kind = FullAttention()
    heads: int = 1
    head_dim: int = 64
    planes: int = 2
    """2 for keys and values, 1 for keys alone or for a state."""

    def __post_init__(self) -> None:
        if min(self.heads, self.head_dim, self.planes) < 1:
            raise InvalidSetupError(f"heads, head_dim and planes must be at least 1: {self}")

    @property
    def elements_per_slot(self) -> int:
        return self.planes * self.heads * self.head_dim
