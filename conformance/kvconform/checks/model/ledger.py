"""Every block that has been committed: which pages may be cached, and which must be."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvconform.driver.rules import Rule
from kvconform.protocol import Scope

Mask = NDArray[np.bool_]


def common_length(left: Sequence[object], right: Sequence[object]) -> int:
    for index, (ours, theirs) in enumerate(zip(left, right, strict=False)):
        if ours != theirs:
            return index
    return min(len(left), len(right))


@dataclass(eq=False)
class Block:
    """The token keys of one block, whole or partial, after those of all its ancestors."""

    keys: tuple[int, ...]
    parent: Block | None = None
    children: dict[tuple[int, ...], Block] = field(default_factory=dict)

    def relatives(self, keys: Sequence[int]) -> list[Block]:
        """The children that begin with these keys."""
        return [b for b in self.children.values() if b.keys[: len(keys)] == tuple(keys)]


class Page(NamedTuple):
    block: Block
    group: int


class Reach(NamedTuple):
    """What the ledger has for one lookup. Both masks are indexed by the length of a hit."""

    possible: Mask
    certain: Mask
    parents: list[Block]
    """For each block of the lookup, as far as it is known, the block before it."""


class Ledger:
    def __init__(self, block: int, rules: Sequence[Rule]) -> None:
        self._block = block
        self._rules = rules
        self._roots: dict[Scope, Block] = {}
        self.may_hit: set[Page] = set()
        """The pages that a manager may have."""
        self.must_hit: dict[Page, str] = {}
        """The pages that it must have, each with the clause that says so."""
        self.freed: set[Page] = set()
        """The pages that the release of a conversation's record has ever freed."""
        self.listed: set[Page] = set()
        """The pages that a live record lists."""

    def chain(self, scope: Scope, keys: Sequence[int], known: Sequence[Block] = ()) -> list[Block]:
        """The blocks of these keys, entered if they are new. `known` are the leading ones."""
        blocks = list(known)
        parent = blocks[-1] if blocks else self._roots.setdefault(scope, Block(()))
        for start in range(len(blocks) * self._block, len(keys), self._block):
            piece = tuple(keys[start : start + self._block])
            if piece not in parent.children:
                parent.children[piece] = Block(piece, parent)
            parent = parent.children[piece]
            blocks.append(parent)
        return blocks

    def reach(self, scope: Scope, keys: Sequence[int]) -> Reach:
        may, must = present = np.zeros((2, len(self._rules), len(keys)), np.bool_)
        parents = list(self._parents(scope, keys))
        for index, parent in enumerate(parents):
            start = index * self._block
            piece = tuple(keys[start : start + self._block])
            for child in parent.children.values():
                shared = len(piece) if child.keys == piece else common_length(child.keys, piece)
                for group, rule in enumerate(self._rules if shared else ()):
                    # A state stands for the exact end of its block's keys.
                    first = len(child.keys) - 1 if rule.is_state else 0
                    if (child, group) in self.may_hit:
                        may[group, start + first : start + shared] = True
                    if (child, group) in self.must_hit:
                        must[group, start + first : start + shared] = True
        possible, certain = self._resumable(present)
        return Reach(possible, certain, parents)

    def _parents(self, scope: Scope, keys: Sequence[int]) -> Iterator[Block]:
        parent = self._roots.get(scope)
        for start in range(0, len(keys), self._block):
            if parent is None:
                return
            yield parent
            parent = parent.children.get(tuple(keys[start : start + self._block]))

    def _resumable(self, present: Mask) -> Mask:
        """For each length, whether every group has all the positions that it would read.

        `present` is by bound, group and position. The result is by bound and length.
        """
        lengths = np.arange(present.shape[2] + 1)
        missing_before = np.zeros((len(self._rules), 2, len(lengths)), np.int64)
        np.cumsum(~present.swapaxes(0, 1), axis=2, out=missing_before[:, :, 1:])
        for rule, missing in zip(self._rules, missing_before, strict=True):
            if not rule.keeps_all:
                before_window = missing[:, np.maximum(0, lengths - rule.recent)]
                missing += missing[:, np.minimum(lengths, rule.sinks)] - before_window
        return np.asarray(~missing_before.any(axis=0))
