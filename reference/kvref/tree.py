"""The index of reusable pages: a radix tree for each reuse scope, which compares tokens exactly.

A node holds a run of whole blocks, or is a *tail*: a leaf with one partly filled block. For each
block it has one page in each group, or a *hole* (`NO_PAGE`) where a group has none. Holes arise
in groups that can go on without their older blocks, such as those with a sliding window.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from kvref.group import Group
from kvref.keys import TOKEN_BYTES, Root
from kvref.node import Key, Node, shared_tokens
from kvref.pages import NO_PAGE, Pages
from kvref.placement import OnRemove, Placement

Path = list[tuple[Node, int]]
"""Nodes from a root down, each with the number of its blocks that a key matches."""
Duplicates = tuple[Group, Pages]
"""A group, and cached pages of it whose contents a request also has in pages of its own."""


class PrefixTree:
    """Maps prefixes of tokens to their pages. It locks none: a pool evicts by calling `remove`."""

    def __init__(self, groups: Sequence[Group], on_remove: OnRemove | None) -> None:
        self._groups = groups
        self._tokens_per_block = groups[0].tokens_per_block
        self._block_bytes = self._tokens_per_block * TOKEN_BYTES
        """The length in bytes of one block's tokens in a key."""
        self._roots: dict[Root, Node] = {}
        self._scopes: dict[Node, Root] = {}
        """The scope of each root: the inverse of `_roots`."""
        self._placement = Placement(groups, on_remove)
        for group in groups:
            group.pool.on_evict = partial(self.remove, group)

    def path(self, scope: Root, key: Key) -> Path:
        """Return the nodes that match whole blocks of `key`, or none if the scope has no tree."""
        if scope not in self._roots:
            return []
        return self._follow(self._roots[scope], key)

    def pages(self, group: Group) -> Iterator[tuple[int, int]]:
        """Yield each cached page of the group, with the number of tokens that it is cached for."""
        nodes = list(self._roots.values())
        while nodes:
            node = nodes.pop()
            nodes += node.children
            tokens = len(node.first_block) // TOKEN_BYTES
            for page in node.pages[group.index].tolist():
                if page != NO_PAGE:
                    yield page, tokens

    def node_ending_with(self, column: Pages) -> Node | None:
        """Return the node, if any, that ends with this block, given as its page in each group."""
        for group, page in zip(self._groups, column.tolist(), strict=True):
            if page != NO_PAGE and group.pool.cached[page]:
                node = self._placement.owner(group, page)
                return node if node.pages[group.index, -1] == page else None
        return None

    def insert(self, scope: Root, key: Key, table: Pages, after: Node | None) -> list[Duplicates]:
        """Make the locked pages in `table` reusable for `key`, wherever the tree has none yet.

        `key` and `table` begin where the node `after` ends, or else at the root.

        Where the tree has an idle page for a block already, the two pages merge, and the tree's
        replaces the caller's in `table`. Returns the tree's pages that could not merge, because
        another request holds one of the two.
        """
        if after is None:
            after = self._roots.get(scope) or self._plant(scope)
        path = self._follow(after, key)
        # Nodes count blocks from the root, whereas `key` and `table` count from this block.
        first_block = after.start + after.blocks

        # The blocks whose tokens the tree has already.
        duplicates: list[Duplicates] = []
        for node, matched in path[1:]:
            start = node.start - first_block
            duplicates += self._fill(node, table[:, start : start + matched])

        # The whole blocks that are new to it.
        node, matched = path[-1]
        known_blocks = node.start + matched - first_block
        whole_blocks = len(key) // self._block_bytes
        if known_blocks < whole_blocks:
            new_key = key[known_blocks * self._block_bytes : whole_blocks * self._block_bytes]
            node = self._split(node, matched)
            node = self._extend(node, new_key, table[:, known_blocks:whole_blocks])
            matched = node.blocks

        # The partly filled block at the end.
        tail_key = key[whole_blocks * self._block_bytes :]
        if tail_key:
            node = self._split(node, matched)
            self._add_tail(node, tail_key, table[:, whole_blocks:])

        self._tidy(node)
        return duplicates

    def remove(self, group: Group, pages: Pages) -> None:
        """Take cached pages out, along with every page that is of no use without them."""
        damaged = self._placement.first_blocks(group, pages)
        # No hit can pass a missing block that never goes stale, so all that follows it is cut off.
        # A tail is cut off too: it can only end a hit, and there every group needs a page.
        lost = []
        for node, first_block in damaged.items():
            if first_block < group.permanent_blocks or self._is_tail(node):
                lost += self._cut(node, first_block - node.start)
        self._placement.release(lost)

        # Any other page leaves a hole, because a longer hit may not need it.
        if group.frees_blocks:
            still_cached = pages[group.pool.cached[pages]]
            if len(still_cached):
                self._placement.leave_holes(group, still_cached)

        for node in damaged:
            self._tidy(node)

    def clear(self) -> None:
        """Take every page out, in every scope."""
        for root in list(self._scopes):
            lost = self._cut(root, 0)
            self._placement.release(lost)
            self._tidy(root)

    def _follow(self, node: Node, key: Key) -> Path:
        """Return the path from `node` down that matches `key`, which begins where `node` ends."""
        path = [(node, node.blocks)]
        while len(key) >= self._block_bytes:
            child = node.child_starting_with(key[: self._block_bytes])
            if child is None:
                break
            shared = shared_tokens(child.key, key)
            path.append((child, shared // self._tokens_per_block))
            if shared * TOKEN_BYTES < len(child.key):
                break
            node = child
            key = key[len(child.key) :]
        return path

    def _new_node(self, parent: Node, start: int, key: Key, pages: Pages) -> Node:
        node = Node(start, key, pages.copy(), self._block_bytes)
        self._placement.add(node)
        parent.attach(node)
        return node

    def _discard(self, node: Node) -> None:
        """Forget a node that its parent no longer lists. The caller sees to its pages."""
        self._placement.forget(node)
        node.parent = None
        node.children = []

    def _plant(self, scope: Root) -> Node:
        """Make and return the root for a scope that has none."""
        no_pages = np.empty((len(self._groups), 0), np.int64)
        root = Node(0, b"", no_pages, self._block_bytes)
        self._roots[scope] = root
        self._scopes[root] = scope
        return root

    def _is_tail(self, node: Node) -> bool:
        return 0 < len(node.first_block) < self._block_bytes

    def _fill(self, node: Node, table: Pages) -> Iterator[Duplicates]:
        """Offer a request's pages for the leading blocks of a node that has the same tokens.

        Each page fills a hole, or merges with the node's page. Yields the node's pages for which
        neither was possible. The work is done only as the result is iterated.
        """
        for group in self._groups:
            offered = table[group.index]
            stored = node.pages[group.index]
            is_other_page = (offered != stored[: len(offered)]) & (offered != NO_PAGE)
            blocks = is_other_page.nonzero()[0]
            if not len(blocks):
                continue

            is_hole = stored[blocks] == NO_PAGE
            holes = blocks[is_hole]
            if len(holes):
                stored[holes] = offered[holes]
                self._placement.add_pages(group, node, holes)
                blocks = blocks[~is_hole]

            # A merge changes the page id in this request's table only. So the request must be the
            # only holder of its page: a fork that shared it would be left with the old id.
            locks = group.pool.locks
            can_merge = (locks[stored[blocks]] == 0) & (locks[offered[blocks]] == 1)
            merging = blocks[can_merge]
            if len(merging):
                group.pool.merge(stored[merging], offered[merging])
                offered[merging] = stored[merging]
            if len(merging) < len(blocks):
                yield group, stored[blocks[~can_merge]]

    def _extend(self, node: Node, key: Key, table: Pages) -> Node:
        """Add new blocks after `node`, and return the node that ends with them."""
        self._drop_tails_served_by(node, key[: self._block_bytes], table[:, 0])
        # A leaf grows in place. A root never has blocks, and a tail is always a node of its own.
        if node.parent and not node.children and len(key) >= self._block_bytes:
            first_new = node.blocks
            node.key += key
            node.pages = np.concatenate((node.pages, table), axis=1)
        else:
            first_new = 0
            node = self._new_node(node, node.start + node.blocks, key, table)
        for group in self._groups:
            blocks_with_page = (table[group.index] != NO_PAGE).nonzero()[0]
            self._placement.add_pages(group, node, first_new + blocks_with_page)
        return node

    def _add_tail(self, node: Node, key: Key, table: Pages) -> None:
        """Add a partly filled block after `node`, unless a child of it serves the same hits."""
        sibling = node.child_starting_with(key)
        if sibling and (sibling.first_block == key or self._serves_prefixes(sibling.pages[:, 0])):
            return
        self._extend(node, key, table)

    def _serves_prefixes(self, pages: Pages) -> bool:
        """Return whether a hit could end on any token of a block with this page in each group.

        A recurrent state rules that out, because it is valid only after its last token.
        """
        if NO_PAGE in pages.tolist():
            return False
        return not any(group.kind.is_recurrent for group in self._groups)

    def _drop_tails_served_by(self, node: Node, block: Key, pages: Pages) -> None:
        """Remove the tails after `node` that a new block, which begins with them, makes useless."""
        if not node.children or not self._serves_prefixes(pages):
            return
        for shared, child in list(node.children_like(block)):
            is_prefix_of_block = len(child.key) == shared * TOKEN_BYTES
            if is_prefix_of_block:
                lost = self._cut(child, 0)
                self._placement.release(lost)
                node.detach(child)
                self._discard(child)

    def _split(self, node: Node, blocks: int) -> Node:
        """Return a node that ends after this many of `node`'s blocks, splitting it if need be.

        In a split, the leading blocks move to a new parent, and `node` keeps the rest.
        """
        parent = node.parent
        if blocks == node.blocks or parent is None:
            return node
        head_bytes = blocks * self._block_bytes
        parent.detach(node)
        head = self._new_node(parent, node.start, node.key[:head_bytes], node.pages[:, :blocks])

        del node.key[:head_bytes]
        node.start += blocks
        node.pages = node.pages[:, blocks:].copy()
        node.first_block = bytes(node.key[: self._block_bytes])
        head.attach(node)
        self._placement.move(head.pages, head)
        return head

    def _cut(self, node: Node, blocks: int) -> list[Pages]:
        """Keep only this many of the node's blocks, and none of its descendants.

        Returns the tables of pages that were cut off, which the caller must release.
        """
        lost = [node.pages[:, blocks:]]
        node.pages = node.pages[:, :blocks].copy()
        del node.key[blocks * self._block_bytes :]

        descendants = node.children
        node.children = []
        while descendants:
            descendant = descendants.pop()
            lost.append(descendant.pages)
            descendants += descendant.children
            # `remove` may still come to this node, and must not find the same pages again.
            descendant.pages = descendant.pages[:, :0]
            self._discard(descendant)
        return lost

    def _tidy(self, node: Node) -> None:
        """Restore the tree's invariants, after a change to this node.

        The last block of every leaf has a page in some group. Every root has a child. No other
        node has just one child, unless that child is a tail.
        """
        while node.parent and not node.children:
            if node.blocks:
                ends_with_page = max(node.pages[:, -1].tolist()) != NO_PAGE
                if ends_with_page:
                    return
                _, blocks_with_page = (node.pages != NO_PAGE).nonzero()
                if len(blocks_with_page):
                    lost = self._cut(node, int(blocks_with_page.max()) + 1)
                    self._placement.release(lost)
                    return
            # This leaf has no page at all. Without it, its parent may be a leaf in turn.
            parent = node.parent
            parent.detach(node)
            self._discard(node)
            node = parent

        if node in self._scopes and not node.children:
            scope = self._scopes.pop(node)
            del self._roots[scope]
        elif node.parent and len(node.children) == 1 and not self._is_tail(node.children[0]):
            self._absorb(node, node.children[0])

    def _absorb(self, node: Node, child: Node) -> None:
        """Join a node's only child to the end of it."""
        node.key += child.key
        node.pages = np.concatenate((node.pages, child.pages), axis=1)
        node.children = child.children
        self._discard(child)
        for grandchild in node.children:
            grandchild.parent = node
        self._placement.move(child.pages, node)
        if not node.children:
            self._tidy(node)
