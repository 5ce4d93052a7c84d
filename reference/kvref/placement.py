"""The reverse index of the prefix tree: from a cached page to its node, as an eviction needs."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from kvref.group import Group
from kvref.node import Node
from kvref.pages import NO_PAGE, Pages, present

OnRemove = Callable[[Group, Pages], None]
"""Called with a group's pages as they leave the tree, just before their pool is told."""


class Placement:
    """Knows the node and block of each cached page, and tells the pools which pages are cached.

    The tree must report here every page that enters it, leaves it or changes node.
    """

    def __init__(self, groups: Sequence[Group], on_remove: OnRemove | None) -> None:
        self._groups = groups
        self._on_remove = on_remove
        self._nodes: dict[int, Node] = {}
        """Every node but the roots, by its number."""
        self._last_number = 0
        self._owners = [np.zeros(group.pool.total, np.int64) for group in groups]
        """For each group and cached page, the number of the node that has the page."""
        self._blocks = [np.zeros(group.pool.total, np.int32) for group in groups]
        """For each group and cached page, the index of its block, counted from the root."""

    def add(self, node: Node) -> None:
        """Give a new node the number by which arrays refer to it."""
        self._last_number += 1
        node.number = self._last_number
        self._nodes[node.number] = node

    def forget(self, node: Node) -> None:
        del self._nodes[node.number]

    def add_pages(self, group: Group, node: Node, columns: Pages) -> None:
        """Record as cached the group's pages in these columns of the node's table."""
        pages = node.pages[group.index][columns]
        self._owners[group.index][pages] = node.number
        self._blocks[group.index][pages] = (node.start + columns).astype(np.int32)
        group.pool.cached[pages] = True

    def move(self, table: Pages, node: Node) -> None:
        """Record that the cached pages in `table` now belong to this node."""
        for index, owners in enumerate(self._owners):
            owners[present(table[index])] = node.number

    def owner(self, group: Group, page: int) -> Node:
        """Return the node that has this cached page."""
        number = self._owners[group.index].item(page)
        return self._nodes[number]

    def first_blocks(self, group: Group, pages: Pages) -> dict[Node, int]:
        """Map each node that has some of these pages to the earliest of their blocks in it.

        Blocks are counted from the root.
        """
        firsts: dict[Node, int] = {}
        for node, blocks in self._runs(group, pages):
            first = blocks.item(blocks.argmin())
            firsts[node] = min(first, firsts.get(node, first))
        return firsts

    def leave_holes(self, group: Group, pages: Pages) -> None:
        """Take these pages out of their nodes and out of the cache. The nodes keep their tokens."""
        for node, blocks in self._runs(group, pages):
            node.pages[group.index, blocks - node.start] = NO_PAGE
        self._withdraw(group, pages)

    def release(self, tables: Sequence[Pages]) -> None:
        """Take out of the cache the pages in these tables, which were cut from their nodes."""
        if not tables:
            return
        table = np.concatenate(tables, axis=1)
        for group in self._groups:
            pages = present(table[group.index])
            if len(pages):
                self._withdraw(group, pages)

    def _runs(self, group: Group, pages: Pages) -> Iterator[tuple[Node, NDArray[np.int32]]]:
        """Split `pages` into runs that belong to one node, and yield each run's node and blocks."""
        owners = self._owners[group.index][pages]
        blocks = self._blocks[group.index][pages]
        is_last_of_run = owners[1:] != owners[:-1]
        last_indices = is_last_of_run.nonzero()[0].tolist()
        last_indices.append(len(pages) - 1)
        start = 0
        for last in last_indices:
            node = self._nodes[owners.item(start)]
            yield node, blocks[start : last + 1]
            start = last + 1

    def _withdraw(self, group: Group, pages: Pages) -> None:
        if self._on_remove:
            self._on_remove(group, pages)
        group.pool.withdraw(pages)
