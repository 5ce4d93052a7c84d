"""The block table of one request: the pages that it holds."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from kvref.group import Group, blocks_for
from kvref.matching import Match
from kvref.pages import NO_PAGE, Pages, present
from kvref.retention import RetentionRange, split_by_range


class BlockTable:
    """Holds one lock on each page in it, and releases that lock when the page leaves it.

    A *cell* is the entry for one group and one block. Several methods pass around views of cells,
    so that writing to a view changes the table.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        hit: Match,
        priority: int,
        retention: Sequence[RetentionRange],
    ) -> None:
        """Start with the pages of a hit, and lock those that the request will still read.

        A page that leaves the table gets the priority of its block's range, or else `priority`.
        """
        self._priority = priority
        self._retention = retention
        self._groups = groups
        self._tokens_per_block = groups[0].tokens_per_block
        self.pages = hit.table.copy()
        """The page for each group and block, or `NO_PAGE`. It may have spare columns at the end."""
        if len(self.pages) < len(groups):  # A hit has no rows for the groups that are never cached.
            holes = np.full((len(groups) - len(self.pages), hit.table.shape[1]), NO_PAGE)
            self.pages = np.concatenate((self.pages, holes))
        self.extent: int = hit.table.shape[1]
        """The number of blocks in use. All cells from this block on are empty."""
        self.drafted = range(0)
        """The positions of a speculative step that each have a page for their recurrent state."""
        self._draft_pages = self.pages[:, :0]
        """The state page for each group and each position in `drafted`, or `NO_PAGE`."""
        self._slid = [0] * len(groups)
        """For each group, the block before which `slide` has dropped the stale pages."""
        for group, row in self.rows():
            stale = group.stale(hit.length)
            if stale:
                row[stale.start : stale.stop] = NO_PAGE
            if hit.length:
                # In a cached group, a hit has no holes other than its stale blocks.
                needed = present(row) if stale or not group.kind.is_cached else row
                group.pool.lock(needed)

    def rows(self) -> list[tuple[Group, Pages]]:
        """Return each group with a view of its row of the table."""
        return [(group, self.pages[group.index]) for group in self._groups]

    def up_to(self, length: int) -> Pages:
        """Return a view of the blocks of the first `length` tokens, widening the array to fit."""
        blocks = blocks_for(length, self._tokens_per_block)
        self._widen(blocks)
        return self.pages[:, :blocks]

    def vacancies(self, length: int, *, loading: bool) -> list[tuple[Group, Pages]]:
        """Return views of the cells that need a page if the request is to have `length` tokens."""
        self._widen(blocks_for(length, self._tokens_per_block))
        vacant = []
        for group, cells in self._states(0, length):
            # Drafted positions get their pages in order, so the empty cells are the last ones.
            filled = len(present(cells))
            vacant.append((group, cells[filled:]))
        for group in self._groups:
            for run in group.new_blocks(self.extent, length, loading=loading):
                if run:
                    vacant.append((group, self.pages[group.index, run.start : run.stop]))
        return vacant

    def grow(self, length: int, vacancies: Iterable[tuple[Group, Pages]]) -> None:
        """Put new pages in the cells that `vacancies` returned. The caller has checked for room."""
        for group, cells in vacancies:
            cells[:] = group.pool.allocate(len(cells))
        self.extent = max(self.extent, blocks_for(length, self._tokens_per_block))

    def extend(self, columns: Pages) -> None:
        """Add blocks at the end, given as pages by group and block that are locked already."""
        first = self.extent
        self.extent += columns.shape[1]
        self._widen(self.extent)
        self.pages[: len(columns), first : self.extent] = columns

    def expect_drafts(self, positions: range) -> None:
        """Prepare to store a recurrent state after each of these positions, if the model has any.

        A state cannot be rewound, and any of the positions may be the last that is accepted.
        """
        if any(group.kind.is_recurrent for group in self._groups):
            self.drafted = positions
            self._draft_pages = np.full((len(self._groups), len(positions)), NO_PAGE, np.int64)

    def keep_state(self, position: int, length: int) -> None:
        """Make the state after a drafted position that of the request's first `length` tokens.

        The state that it replaces is unlocked, and so are those of the other drafted positions.
        """
        for group, draft_cell in self._states(position, position + 1):
            last_cell = self.up_to(length)[group.index, -1:]
            # After this swap, the loop below unlocks the old state along with the rejected ones.
            old_state = last_cell.copy()
            last_cell[:] = draft_cell
            draft_cell[:] = old_state
        for group, cells in self._states(0, self.drafted.stop):
            self._vacate(group, cells)
        self.drafted = range(0)

    def drop(self, group: Group, blocks: range) -> None:
        """Unlock the group's pages for these blocks, and leave holes in their place."""
        if blocks:
            cells = self.pages[group.index, blocks.start : blocks.stop]
            self.unlock(group, cells, blocks.start)
            cells[:] = NO_PAGE

    def unlock(self, group: Group, cells: Pages, first_block: int) -> None:
        """Unlock the pages of consecutive blocks, and give each the priority of its block."""
        blocks = range(first_block, first_block + len(cells))
        for run, retention in split_by_range(blocks, self._retention, self._tokens_per_block):
            pages = present(cells[run.start - first_block : run.stop - first_block])
            if retention:
                group.pool.unlock(pages, retention.priority, retention.seconds)
            elif len(pages):
                group.pool.unlock(pages, self._priority)

    def slide(self, group: Group, position: int) -> None:
        """Drop the blocks that no token from `position` on reads, and no earlier call dropped."""
        stale = group.stale(position)
        first = max(stale.start, self._slid[group.index])
        self.drop(group, range(first, stale.stop))
        self._slid[group.index] = stale.stop

    def drop_expendable(self, group: Group, blocks: Pages) -> None:
        """Drop these blocks without giving their pages the request's priority.

        The pages are then evicted first, unless an earlier holder has raised their priority.
        """
        row = self.pages[group.index]
        group.pool.unlock(present(row[blocks]), priority=0)
        row[blocks] = NO_PAGE

    def truncate(self, length: int) -> None:
        """Unlock every page after those of the first `length` tokens, drafted states included."""
        surplus = range(blocks_for(length, self._tokens_per_block), self.extent)
        self.extent = min(self.extent, surplus.start)
        for group in self._groups:
            self.drop(group, surplus)
        for group, cells in self._states(length, self.drafted.stop):
            self._vacate(group, cells)

    def offload(self) -> None:
        """Move the device pages that no other request holds to the first lower tiers with room."""
        for group, row in self.rows():
            pool = group.pool
            held = present(row)
            is_held_alone = pool.locks[held] == 1
            is_on_device = pool.physical[held] < pool.size
            remaining = held[is_held_alone & is_on_device]
            for tier in pool.tiers[1:]:
                room = tier.available
                leaving = remaining[:room]
                remaining = remaining[room:]
                if len(leaving):
                    pool.move(leaving, tier)

    def onboard(self) -> None:
        """Bring all the table's pages to the device. The caller has checked that there is room."""
        for group, pages in zip(self._groups, self.off_device(), strict=True):
            if len(pages):
                group.pool.move(pages, group.pool.device)

    def off_device(self) -> list[Pages]:
        """Return, for each group, the table's pages that lie in a lower tier."""
        return [group.pool.off_device(present(row)) for group, row in self.rows()]

    def slots(self, group: Group, start: int, stop: int) -> NDArray[np.int64]:
        """Return the slot of each position in `[start, stop)`; negative where there is no page."""
        first_block, offset = divmod(start, self._tokens_per_block)
        pages = self.up_to(stop)[group.index, first_block:]
        slots = group.slots(pages)[offset : offset + stop - start]
        # Drafted positions come last. A state page has one slot, numbered as its physical block.
        for state_group, cells in self._states(start, stop):
            if state_group is group:
                slots[-len(cells) :] = group.pool.physical[cells]
        return slots

    def _states(self, start: int, stop: int) -> list[tuple[Group, Pages]]:
        """Return each recurrent group with a view of its drafted states in `[start, stop)`.

        The list is empty if nothing is drafted, or if the range ends before the drafts begin.
        """
        first = self.drafted.start
        if not self.drafted or stop <= max(start, first):
            return []
        cells = self._draft_pages[:, max(0, start - first) : stop - first]
        return [(group, cells[group.index]) for group in self._groups if group.kind.is_recurrent]

    def _vacate(self, group: Group, cells: Pages) -> None:
        """Unlock the drafted states in this view of cells, and empty the cells."""
        pages = present(cells)
        if len(pages):
            group.pool.unlock(pages, self._priority)
            cells[:] = NO_PAGE

    def _widen(self, blocks: int) -> None:
        """Make `pages` at least this many blocks wide. If it grows, older views of it go stale."""
        width = self.pages.shape[1]
        if width < blocks:
            wider = np.empty((len(self._groups), 2 * blocks), np.int64)
            wider[:, :width] = self.pages
            wider[:, width:] = NO_PAGE
            self.pages = wider
