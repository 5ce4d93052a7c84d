"""A group: the layers of one kind, which share a pool of pages and a row of each block table."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kvref.layers import Kind
from kvref.pages import PagePool, Pages, PhysicalBlocks


def blocks_for(tokens: int, tokens_per_block: int) -> int:
    """Return how many blocks this many tokens take, rounding up."""
    return -(-tokens // tokens_per_block)


@dataclass(frozen=True)
class Group:
    """Restates in blocks what its layer kind says about positions.

    A block is *stale* once no later token will read it, as when a sliding window has passed it.
    """

    index: int
    kind: Kind
    layers: tuple[int, ...]
    """The indices of the model's layers that are in the group."""
    tokens_per_block: int
    pool: PagePool
    page_bytes: int
    kernel_blocks: int
    """How many of the kernels' blocks a page holds: 1, unless the layers have smaller blocks."""

    @cached_property
    def slots_per_page(self) -> int:
        return self.kind.slots_per_page(self.tokens_per_block)

    @cached_property
    def slot_in_page(self) -> NDArray[np.int64]:
        """For each position in a block, its slot within the page. Several may share one slot."""
        offsets = np.arange(self.tokens_per_block, dtype=np.int64)
        return offsets * self.slots_per_page // self.tokens_per_block

    @cached_property
    def permanent_blocks(self) -> int:
        """How many leading blocks never go stale. No hit can do without one of them.

        For a window these are the blocks of its sinks. For full attention the number is huge.
        """
        return self.stale(sys.maxsize).start

    @cached_property
    def frees_blocks(self) -> bool:
        """Whether any block goes stale, if a request grows long enough."""
        return bool(self.stale(sys.maxsize))

    def slots(self, pages: Pages) -> NDArray[np.int64]:
        """Return the slot of each position in the blocks with these pages; negative in a hole."""
        first_slots = self.pool.physical[pages].astype(np.int64) * self.slots_per_page
        slots = first_slots.repeat(self.tokens_per_block)
        # This is `np.tile(self.slot_in_page, len(pages))`, without the overhead of that function.
        slots += self.slot_in_page[None].repeat(len(pages), axis=0).ravel()
        return slots

    def for_kernels(self, physical: PhysicalBlocks) -> PhysicalBlocks:
        """Replace each physical block, along the last axis, with the kernel blocks inside it."""
        if self.kernel_blocks == 1:
            return physical
        parts = physical[..., None] * self.kernel_blocks + np.arange(self.kernel_blocks)
        width = physical.shape[-1] * self.kernel_blocks
        return parts.reshape(*physical.shape[:-1], width).astype(np.int32)

    def stale(self, position: int) -> range:
        """Return the blocks that no token from `position` on will read."""
        unread = self.kind.unread(position)
        # Both ends round inwards, because a block is stale only if all of it is unread.
        first = blocks_for(unread.start, self.tokens_per_block)
        stop = unread.stop // self.tokens_per_block
        return range(first, max(first, stop))

    def next_stale(self, position: int) -> int:
        """Return the first position after this one at which another block may go stale."""
        unread_in_block = self.kind.unread(position).stop % self.tokens_per_block
        return position + self.tokens_per_block - unread_in_block

    def needed(self, position: int) -> Pages:
        """Return the indices of the blocks that a request must have to go on from `position`."""
        runs = self.new_blocks(0, position, loading=True)
        return np.concatenate([np.arange(run.start, run.stop) for run in runs])

    def new_blocks(self, first: int, length: int, *, loading: bool) -> Sequence[range]:
        """Return the runs of blocks, from `first` on, that need a page to reach `length` tokens.

        A step of attention writes every block. A connector's load, or a step of a recurrent layer,
        writes only the blocks that are not stale at `length`.
        """
        end = blocks_for(length, self.tokens_per_block)
        if not (loading or self.kind.is_recurrent):
            return (range(first, end),)
        stale = self.stale(length)
        before_stale = range(first, stale.start)
        after_stale = range(max(first, stale.stop), end)
        return before_stale, after_stale
