"""A layer kind's rule, restated in blocks, beside the pool that its pages come from."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kvref.layers import Kind
from kvref.pages import PagePool, Pages


def blocks_for(tokens: int, tokens_per_block: int) -> int:
    return -(-tokens // tokens_per_block)


@dataclass(frozen=True)
class Group:
    index: int
    kind: Kind
    layers: tuple[int, ...]
    tokens_per_block: int
    pool: PagePool

    @cached_property
    def slots_per_page(self) -> int:
        return self.kind.slots_per_page(self.tokens_per_block)

    @cached_property
    def slot_in_page(self) -> NDArray[np.int64]:
        """For each position of a block."""
        size = self.tokens_per_block
        return np.arange(size, dtype=np.int64) * self.slots_per_page // size

    @cached_property
    def permanent_blocks(self) -> int:
        """How many leading blocks never go stale. No hit can do without one of them."""
        return self.stale(sys.maxsize).start

    @cached_property
    def frees_blocks(self) -> bool:
        """Whether blocks go stale."""
        return bool(self.stale(sys.maxsize))

    def slots(self, pages: Pages) -> NDArray[np.int64]:
        """The slot of each position in these blocks; negative in a hole."""
        firsts = self.pool.physical[pages].astype(np.int64) * self.slots_per_page
        slots = firsts.repeat(self.tokens_per_block)
        slots += self.slot_in_page[None].repeat(len(pages), axis=0).ravel()
        return slots

    def stale(self, position: int) -> range:
        """The blocks that no token from `position` on will read."""
        unread = self.kind.unread(position)
        first = blocks_for(unread.start, self.tokens_per_block)
        return range(first, max(first, unread.stop // self.tokens_per_block))

    def next_stale(self, position: int) -> int:
        """No more blocks go stale between `position` and this later one."""
        size = self.tokens_per_block
        return position + size - self.kind.unread(position).stop % size

    def needed(self, position: int) -> Pages:
        """The blocks that a request must have in order to go on from `position`."""
        runs = self.new_blocks(0, position, loading=True)
        return np.concatenate([np.arange(run.start, run.stop) for run in runs])

    def new_blocks(self, first: int, length: int, *, loading: bool) -> Sequence[range]:
        """The runs of blocks, from `first` on, that get a page when a request grows to `length`.

        A step of attention writes every block. A load, or a state, only what is needed afterwards.
        """
        end = blocks_for(length, self.tokens_per_block)
        if not (loading or self.kind.is_recurrent):
            return (range(first, end),)
        stale = self.stale(length)
        return range(first, stale.start), range(max(first, stale.stop), end)
