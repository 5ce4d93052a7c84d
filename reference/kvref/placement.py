"""Where in the prefix tree each cached page hangs, so that an eviction can find it."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from kvref.group import Group
from kvref.node import Node
from kvref.pages import NO_PAGE, Pages, present

OnRemove = Callable[[Group, Pages], None]


class Placement:
    """Every page that enters or leaves the tree passes through here, and its pool is told."""

    def __init__(self, groups: Sequence[Group], on_remove: OnRemove | None) -> None:
        self._groups, self._on_remove = groups, on_remove
        self._nodes: dict[int, Node] = {}
        self._last_number = 0
        # By group and page: its node, and its block counted from the root.
        self._owners = [np.zeros(group.pool.total, np.int64) for group in groups]
        self._blocks = [np.zeros(group.pool.total, np.int32) for group in groups]

    def add(self, node: Node) -> None:
        node.number = self._last_number = self._last_number + 1
        self._nodes[node.number] = node

    def forget(self, node: Node) -> None:
        del self._nodes[node.number]

    def hang(self, group: Group, node: Node, columns: Pages) -> None:
        """The pages in these columns of the node are new to the tree."""
        pages = node.pages[group.index][columns]
        self._owners[group.index][pages] = node.number
        self._blocks[group.index][pages] = (node.start + columns).astype(np.int32)
        group.pool.cached[pages] = True

    def move(self, table: Pages, node: Node) -> None:
        for index, owners in enumerate(self._owners):
            owners[present(table[index])] = node.number

    def owner(self, group: Group, page: int) -> Node:
        return self._nodes[self._owners[group.index].item(page)]

    def first_blocks(self, group: Group, pages: Pages) -> dict[Node, int]:
        """The nodes that have some of these pages, each with the earliest block that does."""
        firsts: dict[Node, int] = {}
        for node, blocks in self._runs(group, pages):
            first = blocks.item(blocks.argmin())
            firsts[node] = min(first, firsts.get(node, first))
        return firsts

    def leave_holes(self, group: Group, pages: Pages) -> None:
        for node, blocks in self._runs(group, pages):
            node.pages[group.index, blocks - node.start] = NO_PAGE
        self._withdraw(group, pages)

    def release(self, tables: Sequence[Pages]) -> None:
        """These tables have been cut out of their nodes."""
        if tables:
            table = np.concatenate(tables, axis=1)
            for group in self._groups:
                if len(pages := present(table[group.index])):
                    self._withdraw(group, pages)

    def _runs(self, group: Group, pages: Pages) -> Iterator[tuple[Node, NDArray[np.int32]]]:
        """For each run of these pages that hangs in one node, that node and their blocks."""
        owners, blocks = self._owners[group.index][pages], self._blocks[group.index][pages]
        start = 0
        for last in [*(owners[1:] != owners[:-1]).nonzero()[0].tolist(), len(pages) - 1]:
            yield self._nodes[owners.item(start)], blocks[start : last + 1]
            start = last + 1

    def _withdraw(self, group: Group, pages: Pages) -> None:
        if self._on_remove:
            self._on_remove(group, pages)
        group.pool.withdraw(pages)
