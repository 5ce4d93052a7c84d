"""One edge of the prefix tree."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter

import numpy as np

from kvref.keys import TOKEN_BYTES
from kvref.pages import Pages

Key = bytes | bytearray | memoryview
_by_first_block = attrgetter("first_block")


def shared_tokens(stored: bytes | bytearray, key: Key) -> int:
    """How many leading tokens the two have in common."""
    key = key[: len(stored)]
    count = len(key) // TOKEN_BYTES
    if stored.startswith(key):
        return count
    return int((np.frombuffer(stored, np.uint32, count) != np.frombuffer(key, np.uint32)).argmax())


class Node:
    """A run of whole blocks, or a *tail*: a leaf of one partial block. A root has no blocks."""

    __slots__ = ("children", "first_block", "key", "number", "pages", "parent", "start")

    def __init__(self, start: int, key: Key, pages: Pages, block_bytes: int) -> None:
        self.number = 0
        """Names it in arrays. A root has no pages, and so needs none."""
        self.start = start
        """How many blocks lie before this node's first."""
        self.key = bytearray(key)
        self.first_block = bytes(key[:block_bytes])
        self.pages = pages
        """By group and block. A group that does not always need a block may have no page there."""
        self.parent: Node | None = None
        self.children: list[Node] = []
        """Sorted by first block, so the ones that begin alike lie together."""

    @property
    def blocks(self) -> int:
        return int(self.pages.shape[1])

    def attach(self, child: Node) -> None:
        child.parent = self
        insort(self.children, child, key=_by_first_block)

    def detach(self, child: Node) -> None:
        del self.children[bisect_left(self.children, child.first_block, key=_by_first_block)]
        child.parent = None

    def child_starting_with(self, prefix: Key) -> Node | None:
        """If several children begin so and one is exactly `prefix`, it is that one."""
        index = bisect_left(self.children, bytes(prefix), key=_by_first_block)
        if index < len(self.children) and self.children[index].first_block.startswith(prefix):
            return self.children[index]
        return None

    def children_like(self, block: Key) -> Iterator[tuple[int, Node]]:
        """For each length, longest first, a child that shares that many tokens with `block`."""
        index = bisect_left(self.children, bytes(block), key=_by_first_block)
        longest = 0
        for neighbour in self.children[max(0, index - 1) : index + 1]:
            if neighbour.first_block.startswith(block[:TOKEN_BYTES]):
                longest = max(longest, shared_tokens(neighbour.first_block, block))
        for length in range(longest, 0, -1):
            if child := self.child_starting_with(block[: length * TOKEN_BYTES]):
                yield length, child
