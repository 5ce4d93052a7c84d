"""The one routine that finds a hit. Admission and the probe both call it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvref.group import Group
from kvref.keys import TOKEN_BYTES
from kvref.node import Key, Node, shared_tokens
from kvref.pages import NO_PAGE, Pages
from kvref.tree import Path


class Match(NamedTuple):
    length: int
    table: Pages
    """What the tree has for the matched blocks, by group. It may have more than a hit needs."""


class Matcher(NamedTuple):
    """Finds the longest prefix at which every group has all that it needs. Changes nothing."""

    groups: Sequence[Group]
    partial: bool = True
    """Whether a hit may end inside a block."""
    copies: bool = True
    """If not, such a hit takes the block over, which only an idle last block allows."""

    def match(self, path: Path, key: Key) -> Match:
        # The tree never keeps a block that follows a missing permanent one.
        freeing = [group for group in self.groups if group.frees_blocks]
        for match in self._candidates(path, key):
            if all(self._can_resume(group, match) for group in freeing):
                return match
        return Match(0, np.empty((len(self.groups), 0), np.int64))

    @staticmethod
    def _can_resume(group: Group, match: Match) -> bool:
        first = max(group.permanent_blocks, group.stale(match.length).stop)
        return NO_PAGE not in match.table[group.index, first:].tolist()

    def _candidates(self, path: Path, key: Key) -> Iterator[Match]:
        """Each place where a hit might end, longest first. A short one may fail where a longer
        one holds, and the reverse, so none can be ruled out by trying another."""
        if not path:
            return
        size = self.groups[0].tokens_per_block
        table = np.concatenate([node.pages[:, :matched] for node, matched in path], axis=1)
        for node, matched in reversed(path):
            end = node.start + matched
            for length, pages in self._partial_blocks(node, matched, key):
                columns = table[:, :end], pages[:, None]
                yield Match(end * size + length, np.concatenate(columns, axis=1))
            # The longest nearly always holds. Holes are searched for only if it does not.
            if matched:
                yield Match(end * size, table[:, :end])
                complete = (node.pages[:, : matched - 1] != NO_PAGE).all(axis=0)
                for block in node.start + np.flatnonzero(complete)[::-1] + 1:
                    yield Match(int(block) * size, table[:, :block])

    def _partial_blocks(self, node: Node, matched: int, key: Key) -> Iterator[tuple[int, Pages]]:
        """The blocks that could end a hit just after this many of the node's."""
        block_bytes = self.groups[0].tokens_per_block * TOKEN_BYTES
        offset = (node.start + matched) * block_bytes
        if not (wanted := key[offset : offset + block_bytes - TOKEN_BYTES]):
            return
        if matched < node.blocks:
            stored = node.key[matched * block_bytes : (matched + 1) * block_bytes]
            options, column = iter([(shared_tokens(stored, wanted), node)]), matched
        else:
            options, column = node.children_like(wanted), 0
        for length, owner in options:
            exact = len(owner.key) == length * TOKEN_BYTES
            ends_lookup = offset + length * TOKEN_BYTES == len(key)
            if (
                length
                and (self.partial or (exact and ends_lookup))
                and (exact or not any(group.kind.is_recurrent for group in self.groups))
                and (self.copies or self._is_idle_end(owner, column))
            ):
                yield length, owner.pages[:, column]

    def _is_idle_end(self, node: Node, column: int) -> bool:
        pages = zip(self.groups, node.pages[:, column], strict=True)
        is_end = not node.children and column == node.blocks - 1
        return is_end and not any(group.pool.locks[page] for group, page in pages)
