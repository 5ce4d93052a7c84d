"""A node of the prefix tree, with the tokens and pages of the edge that leads to it."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter

import numpy as np

from kvref.keys import TOKEN_BYTES
from kvref.pages import Pages

Key = bytes | bytearray | memoryview
"""Tokens as raw bytes, `TOKEN_BYTES` for each, so that a run of them is compared in one call."""
_by_first_block = attrgetter("first_block")


def shared_tokens(stored: bytes | bytearray, key: Key) -> int:
    """Return how many leading tokens the two keys have in common."""
    key = key[: len(stored)]
    count = len(key) // TOKEN_BYTES
    if stored.startswith(key):
        return count
    differs = np.frombuffer(stored, np.uint32, count) != np.frombuffer(key, np.uint32)
    first_difference = differs.argmax()
    return int(first_difference)


class Node:
    """A run of whole blocks, or a *tail*: a leaf of one partly filled block. A root has none."""

    __slots__ = ("children", "first_block", "key", "number", "pages", "parent", "start")

    def __init__(self, start: int, key: Key, pages: Pages, block_bytes: int) -> None:
        self.number = 0
        """Identifies the node in `Placement`'s arrays. A root has no pages, and so keeps 0."""
        self.start = start
        """How many blocks lie between the root and this node's first block."""
        self.key = bytearray(key)
        """The tokens of the node's own blocks."""
        self.first_block = bytes(key[:block_bytes])
        """The tokens of the node's first block, which tell it from its siblings."""
        self.pages = pages
        """The page for each group and block. A group whose blocks go stale may have `NO_PAGE`."""
        self.parent: Node | None = None
        self.children: list[Node] = []
        """The children, sorted by first block, so that those that begin alike lie together."""

    @property
    def blocks(self) -> int:
        """How many blocks the node has. A tail has one."""
        return int(self.pages.shape[1])

    def attach(self, child: Node) -> None:
        child.parent = self
        insort(self.children, child, key=_by_first_block)

    def detach(self, child: Node) -> None:
        index = bisect_left(self.children, child.first_block, key=_by_first_block)
        del self.children[index]
        child.parent = None

    def child_starting_with(self, prefix: Key) -> Node | None:
        """Return a child whose first block begins with `prefix`, preferring one that equals it."""
        index = bisect_left(self.children, bytes(prefix), key=_by_first_block)
        if index < len(self.children) and self.children[index].first_block.startswith(prefix):
            return self.children[index]
        return None

    def children_like(self, block: Key) -> Iterator[tuple[int, Node]]:
        """Yield `(length, child)` for each prefix of `block` with which some child begins.

        The longest prefix comes first. One child may be yielded for several lengths.
        """
        # The children are sorted, so the best match lies next to where `block` would go.
        index = bisect_left(self.children, bytes(block), key=_by_first_block)
        longest = 0
        for neighbour in self.children[max(0, index - 1) : index + 1]:
            if neighbour.first_block.startswith(block[:TOKEN_BYTES]):
                longest = max(longest, shared_tokens(neighbour.first_block, block))
        for length in range(longest, 0, -1):
            child = self.child_starting_with(block[: length * TOKEN_BYTES])
            if child is not None:
                yield length, child
