"""The prompts of a trace, as a tree that stores a common prefix once.

A prompt is made of *pieces*. A piece repeats one token, which stands for its content, so two pieces
that differ share not even a first token.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Pieces = NDArray[np.int32]
"""One row for each piece: its token, and its length."""

_PIECE_BYTES = 8


def pieces_of(tokens: Sequence[int], lengths: Sequence[int]) -> Pieces:
    """Pieces of length 0 are left out."""
    pieces = np.empty((len(tokens), 2), np.int32)
    pieces[:, 0] = tokens
    pieces[:, 1] = lengths
    return np.compress(pieces[:, 1] > 0, pieces, axis=0)


class Prompt:
    """A node of the tree: its parent's pieces, and then its own. The root is the empty prompt."""

    __slots__ = ("_children", "_packed", "length", "parent")

    def __init__(self, parent: "Prompt | None" = None, packed: bytes = b"") -> None:
        self.parent = parent
        self._packed = packed
        self._children: dict[bytes, Prompt] = {}
        """Each child, by its first piece."""
        self.length: int = int(_unpack(packed)[:, 1].sum()) + (parent.length if parent else 0)
        """In tokens."""

    def followed_by(self, pieces: Pieces) -> "Prompt":
        """The node for this prompt and then `pieces`. Equal prompts are the same node."""
        packed = pieces.tobytes()
        node, offset = self, 0
        while offset < len(packed):
            first = packed[offset : offset + _PIECE_BYTES]
            child = node._children.get(first)
            if child is None:
                child = Prompt(node, packed[offset:])
            elif not packed.startswith(child._packed, offset):
                child = child._split(_common_bytes(child._packed, packed[offset:]))
            node._children[first] = child
            node = child
            offset += len(child._packed)
        return node

    def first_piece(self) -> tuple[int, int]:
        """The token and the length of the piece that follows the parent's last."""
        token, length = _unpack(self._packed)[0].tolist()
        return token, length

    def tokens(self) -> list[int]:
        parts = []
        node: Prompt | None = self
        while node:
            parts.append(node._packed)
            node = node.parent
        pieces = _unpack(b"".join(reversed(parts)))
        # As objects, the tokens of a piece are one Python integer, and not one each.
        tokens: list[int] = pieces[:, 0].astype(object).repeat(pieces[:, 1]).tolist()
        return tokens

    def _split(self, size: int) -> "Prompt":
        """Puts a node with the first `size` bytes above this one, which stays the same prompt."""
        head = Prompt(self.parent, self._packed[:size])
        self.parent = head
        self._packed = self._packed[size:]
        head._children[self._packed[:_PIECE_BYTES]] = self
        return head


def _unpack(packed: bytes) -> Pieces:
    return np.frombuffer(packed, np.int32).reshape(-1, 2)


def _common_bytes(one: bytes, other: bytes) -> int:
    """The size of the leading pieces that both have."""
    size = min(len(one), len(other))
    differs = (_unpack(one[:size]) != _unpack(other[:size])).any(axis=1)
    return int(differs.argmax()) * _PIECE_BYTES if differs.any() else size
