"""LMDeploy's blocks and states as the protocol's pools.

One block table serves every attention layer. The protocol wants a group for each kind of layer, so
each kind gets a pool of its own, and those pools are always alike.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvconform.adapters import layers_by_kind
from kvconform.adapters.lmdeploy.build import RESERVED
from kvconform.protocol import CachedPage, Copy, Group, Pool, Setup, Usage


class Table(NamedTuple):
    blocks: NDArray[np.int64]
    first: int
    """The position at which its blocks begin. Earlier ones have left the window."""
    state: int


class Pools:
    def __init__(self, setup: Setup, scheduler: Any) -> None:
        self._scheduler, self._pages, self._block = scheduler, setup.blocks, setup.tokens_per_block
        by_kind = layers_by_kind(layer.kind for layer in setup.layers)
        self.groups = [Group(layers, pool) for pool, layers in enumerate(by_kind.values())]
        self._has_states = [kind == "recurrent" for kind in by_kind]
        self.pools = [
            Pool(self._pages, 1 if has_states else self._block, RESERVED)
            for has_states in self._has_states
        ]

    def table(self, seq: Any) -> Table:
        [blocks] = self._scheduler.get_block_tables([seq])
        return Table(blocks, seq.num_ignored_history, seq.logical_state)

    def slots(self, table: Table, group: int, start: int, stop: int) -> NDArray[np.int64]:
        if self._has_states[group]:
            return np.full(stop - start, table.state)
        positions = np.arange(max(start, table.first), stop) - table.first
        return table.blocks[positions // self._block] * self._block + positions % self._block

    def copies(self, blocks: Any, states: Any) -> list[Copy]:
        """Each plan is `None`, or a row of sources and a row of targets."""
        copies = []
        for pool, has_states in enumerate(self._has_states):
            plan, size = (states, 1) if has_states else (blocks, self._block)
            if plan is not None:
                for source, target in zip(*plan, strict=True):
                    copies.append(Copy(int(source) * size, int(target) * size, size, pool))
        return copies

    def usage(self) -> list[Usage]:
        blocks = self._block_usage()
        return [self._state_usage() if has_states else blocks for has_states in self._has_states]

    def cached_pages(self) -> list[CachedPage]:
        nodes = self._trie_nodes()
        checkpoints = [node.state_checkpoint for node in nodes if node.state_checkpoint]
        checkpoints = [checkpoint for checkpoint in checkpoints if checkpoint.published]
        tokens_in = {node.block_id: self._block for node in nodes}
        tokens_in |= {c.frozen_block_id: c.step % self._block for c in checkpoints}
        tokens_in.pop(-1, None)
        allocator = self._scheduler.block_manager.allocator
        physical = allocator.get_physical_blocks(np.array(list(tokens_in), np.int64)).tolist()
        pages = []
        for group, has_states in enumerate(self._has_states):
            if has_states:
                pages += [CachedPage(group, c.slot, 1, pool=group) for c in checkpoints]
            else:
                for block, tokens in zip(physical, tokens_in.values(), strict=True):
                    pages.append(CachedPage(group, block * self._block, tokens, pool=group))
        return pages

    def _block_usage(self) -> Usage:
        manager = self._scheduler.block_manager
        blocks = np.array(self._trie_blocks(), np.int64)
        cached = int((manager.allocator.get_ref_count(blocks[blocks >= 0]) == 1).sum())
        free = manager.get_num_free_gpu_blocks()
        return Usage(self._pages - cached - free, cached, free)

    def _trie_blocks(self) -> list[int]:
        """The trie's blocks, and the partial blocks that checkpoints have copied. -1 means none."""
        nodes = self._trie_nodes()
        frozen = [node.state_checkpoint.frozen_block_id for node in nodes if node.state_checkpoint]
        return [node.block_id for node in nodes] + frozen

    def _trie_nodes(self) -> list[Any]:
        nodes = list(self._scheduler.block_trie._roots.values())
        for node in nodes:
            nodes += node.children.values()
        return nodes

    def _state_usage(self) -> Usage:
        states = self._scheduler.state_manager
        checkpoints = states.get_num_allocated_checkpoint_states()
        return Usage(states.get_num_runtime_states(), checkpoints, states.get_num_free())
