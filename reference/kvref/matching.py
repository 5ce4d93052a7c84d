"""Finds the longest hit in the prefix tree. Admission and the probe share it, and so agree."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvref.group import Group
from kvref.keys import TOKEN_BYTES
from kvref.node import Key, Node, shared_tokens
from kvref.pages import NO_PAGE, Pages
from kvref.tree import Path


class Match(NamedTuple):
    """A prefix of `length` tokens, with its pages."""

    length: int
    table: Pages
    """The page for each group and block of the prefix. It may include blocks that are stale."""


class Matcher(NamedTuple):
    """Finds the longest prefix at which every group has all that it needs. Changes nothing."""

    groups: Sequence[Group]
    partial: bool = True
    """Whether a hit may end inside a block.

    If not, a cached partly filled block is still hit by a key that ends with exactly its tokens.
    """
    copies: bool = True
    """Whether a hit that ends inside a block gets a copy of that block.

    If not, the request takes the block over, so it must be the idle last block of a leaf.
    """

    def match(self, path: Path, key: Key) -> Match:
        """Return the longest hit for `key`, given the tree's path for it. It may have length 0."""
        # Only these groups can have holes. In the others, the tree ends at the first missing page.
        freeing = [group for group in self.groups if group.frees_blocks]
        for match in self._candidates(path, key):
            if all(self._can_resume(group, match) for group in freeing):
                return match
        return Match(0, np.empty((len(self.groups), 0), np.int64))

    @staticmethod
    def _can_resume(group: Group, match: Match) -> bool:
        """Return whether the match has every page of the group that the next token reads."""
        # The permanent blocks need no check: the tree keeps nothing after a missing one.
        first = max(group.permanent_blocks, group.stale(match.length).stop)
        return NO_PAGE not in match.table[group.index, first:].tolist()

    def _candidates(self, path: Path, key: Key) -> Iterator[Match]:
        """Yield each prefix along the path at which a hit might end, longest first.

        With windows, a short prefix may be unusable where a longer one is usable, and the reverse.
        So no candidate can be ruled out by trying another.
        """
        if not path:
            return
        block_size = self.groups[0].tokens_per_block
        table = np.concatenate([node.pages[:, :matched] for node, matched in path], axis=1)
        for node, matched in reversed(path):
            end_block = node.start + matched
            for tokens, column in self._partial_blocks(node, matched, key):
                with_partial = np.concatenate((table[:, :end_block], column[:, None]), axis=1)
                yield Match(end_block * block_size + tokens, with_partial)
            if not matched:
                continue
            yield Match(end_block * block_size, table[:, :end_block])

            # That candidate nearly always holds, so the search below seldom runs. A shorter hit
            # can end only with a block that has a page in every group.
            is_complete = (node.pages[:, : matched - 1] != NO_PAGE).all(axis=0)
            earlier_ends = node.start + np.flatnonzero(is_complete) + 1
            for blocks in earlier_ends[::-1]:
                yield Match(int(blocks) * block_size, table[:, :blocks])

    def _partial_blocks(self, node: Node, matched: int, key: Key) -> Iterator[tuple[int, Pages]]:
        """Yield the blocks inside which a hit could end, after `matched` blocks of the node.

        Each comes as the number of its tokens that match and its page in each group, longest first.
        """
        block_bytes = self.groups[0].tokens_per_block * TOKEN_BYTES
        offset = (node.start + matched) * block_bytes
        # A partial match is at least one token short of a whole block.
        wanted = key[offset : offset + block_bytes - TOKEN_BYTES]
        if not wanted:
            return

        # The next block is either in this node, or the first block of one of its children.
        if matched < node.blocks:
            stored = node.key[matched * block_bytes : (matched + 1) * block_bytes]
            options = iter([(shared_tokens(stored, wanted), node)])
            column = matched
        else:
            options = node.children_like(wanted)
            column = 0

        for length, owner in options:
            if not length:
                continue
            is_whole_tail = len(owner.key) == length * TOKEN_BYTES
            ends_key = offset + length * TOKEN_BYTES == len(key)
            if not self.partial and not (is_whole_tail and ends_key):
                continue
            # A recurrent state is valid only after the last token that went into it.
            if not is_whole_tail and any(group.kind.is_recurrent for group in self.groups):
                continue
            if self.copies or self._is_idle_end(owner, column):
                yield length, owner.pages[:, column]

    def _is_idle_end(self, node: Node, column: int) -> bool:
        """Return whether this block of the node is the last of a leaf, and no request holds it."""
        if node.children or column != node.blocks - 1:
            return False
        pages = zip(self.groups, node.pages[:, column], strict=True)
        return not any(group.pool.locks[page] for group, page in pages)
