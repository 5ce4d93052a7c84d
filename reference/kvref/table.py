"""The pages that one request holds."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from kvref.group import Group, blocks_for
from kvref.matching import Match
from kvref.pages import NO_PAGE, Pages, present


class BlockTable:
    """A page by group and block, or `NO_PAGE`. The table holds one lock on each page in it."""

    def __init__(self, groups: Sequence[Group], hit: Match, priority: int) -> None:
        self._priority = priority
        self._groups = groups
        self._tokens_per_block = groups[0].tokens_per_block
        self.pages = hit.table.copy()
        self.extent: int = hit.table.shape[1]
        """No block from this one on has had a page."""
        self.drafted = range(0)
        """The positions that each have a state page of their own, as any may be the last kept."""
        self._draft_pages = self.pages[:, :0]
        self._slid = [0] * len(groups)
        for group, row in self.rows():
            if stale := group.stale(hit.length):
                row[stale.start : stale.stop] = NO_PAGE
            if hit.length:
                group.pool.lock(present(row) if stale else row)

    def rows(self) -> list[tuple[Group, Pages]]:
        return [(group, self.pages[group.index]) for group in self._groups]

    def up_to(self, length: int) -> Pages:
        """A view of the blocks of the first `length` tokens."""
        blocks = blocks_for(length, self._tokens_per_block)
        self._widen(blocks)
        return self.pages[:, :blocks]

    def vacancies(self, length: int, *, loading: bool) -> list[tuple[Group, Pages]]:
        """Views of the cells that need a page if the request is to have `length` tokens."""
        self._widen(blocks_for(length, self._tokens_per_block))
        for_drafts = [(g, cells[len(present(cells)) :]) for g, cells in self._states(0, length)]
        return for_drafts + [
            (group, self.pages[group.index, run.start : run.stop])
            for group in self._groups
            for run in group.new_blocks(self.extent, length, loading=loading)
            if run
        ]

    def grow(self, length: int, vacancies: Iterable[tuple[Group, Pages]]) -> None:
        for group, cells in vacancies:
            cells[:] = group.pool.allocate(len(cells))
        self.extent = max(self.extent, blocks_for(length, self._tokens_per_block))

    def append(self, column: Pages) -> None:
        """Add a block, with a page of each group."""
        self._widen(self.extent + 1)
        self.pages[: len(column), self.extent] = column
        self.extent += 1

    def expect_drafts(self, positions: range) -> None:
        """A state cannot be rewound, so the step stores one after each of these positions."""
        if any(group.kind.is_recurrent for group in self._groups):
            self.drafted = positions
            self._draft_pages = np.full((len(self._groups), len(positions)), NO_PAGE, np.int64)

    def keep_state(self, position: int, length: int) -> None:
        """The state after this drafted position goes on, as that of the first `length` tokens."""
        for group, kept in self._states(position, position + 1):
            cell = self.up_to(length)[group.index, -1:]
            cell[:], kept[:] = kept.copy(), cell.copy()
        for group, cells in self._states(0, self.drafted.stop):
            self._vacate(group, cells)
        self.drafted = range(0)

    def drop(self, group: Group, blocks: range) -> None:
        if blocks:
            self._vacate(group, self.pages[group.index, blocks.start : blocks.stop])

    def slide(self, group: Group, position: int) -> None:
        """Let go of the blocks that have gone stale since the last call."""
        stale = group.stale(position)
        self.drop(group, range(max(stale.start, self._slid[group.index]), stale.stop))
        self._slid[group.index] = stale.stop

    def drop_expendable(self, group: Group, blocks: Pages) -> None:
        """They are evicted first, unless an earlier holder has given them its priority."""
        row = self.pages[group.index]
        group.pool.unlock(present(row[blocks]), priority=0)
        row[blocks] = NO_PAGE

    def truncate(self, length: int) -> None:
        """Let go of every block after those of the first `length` tokens."""
        surplus = range(blocks_for(length, self._tokens_per_block), self.extent)
        self.extent = min(self.extent, surplus.start)
        for group in self._groups:
            self.drop(group, surplus)
        for group, cells in self._states(length, self.drafted.stop):
            self._vacate(group, cells)

    def offload(self) -> None:
        """Move the pages that nobody else holds to the first lower tiers that have room."""
        for group, row in self.rows():
            pool, pages = group.pool, present(row)
            pages = pages[(pool.locks[pages] == 1) & (pool.physical[pages] < pool.size)]
            for tier in pool.tiers[1:]:
                pages, leaving = pages[tier.available :], pages[: tier.available]
                if len(leaving):
                    pool.move(leaving, tier)

    def onboard(self) -> None:
        for group, pages in zip(self._groups, self.off_device(), strict=True):
            if len(pages):
                group.pool.move(pages, group.pool.device)

    def off_device(self) -> list[Pages]:
        return [group.pool.off_device(present(row)) for group, row in self.rows()]

    def slots(self, group: Group, start: int, stop: int) -> NDArray[np.int64]:
        """The slot of each position in `[start, stop)`; negative where there is no page."""
        first, offset = divmod(start, self._tokens_per_block)
        slots = group.slots(self.up_to(stop)[group.index, first:])[offset : offset + stop - start]
        for owner, cells in self._states(start, stop):
            if owner is group:
                slots[-len(cells) :] = group.pool.physical[cells]
        return slots

    def _states(self, start: int, stop: int) -> list[tuple[Group, Pages]]:
        """Views of the cells of the drafted positions in `[start, stop)`, if there are any."""
        first = self.drafted.start
        if not self.drafted or stop <= max(start, first):
            return []
        cells = self._draft_pages[:, max(0, start - first) : stop - first]
        return [(group, cells[group.index]) for group in self._groups if group.kind.is_recurrent]

    def _vacate(self, group: Group, cells: Pages) -> None:
        if len(pages := present(cells)):
            group.pool.unlock(pages, self._priority)
            cells[:] = NO_PAGE

    def _widen(self, blocks: int) -> None:
        if (have := self.pages.shape[1]) < blocks:
            wider = np.empty((len(self._groups), 2 * blocks), np.int64)
            wider[:, :have], wider[:, have:] = self.pages, NO_PAGE
            self.pages = wider
