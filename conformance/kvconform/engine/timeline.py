"""Who held and wrote each page in the steps before a failure."""

from collections import defaultdict

import numpy as np

from kvconform.engine.forward import Access, Forward
from kvconform.protocol import Layout
from kvconform.results import Cell, Row, Timeline

Place = tuple[int, int]
"""A pool and a page."""
Names = dict[Place, dict[int, list[str]]]

_MOST_PAGES = 14
_MOST_NAMES = 4


def timeline(forward: Forward, layout: Layout) -> Timeline | None:
    if not forward.reads:
        return None
    steps = list(range(forward.reads[0][0], forward.step + 1))
    owners: Names = defaultdict(lambda: defaultdict(list))
    writers: Names = defaultdict(lambda: defaultdict(list))

    def note(names: Names, step: int, group: int, access: Access, name: str) -> None:
        for page in np.unique(access.slots // forward.page_width(group)).tolist():
            if name not in (noted := names[layout.groups[group].pool, page][step]):
                noted.append(name)

    for step, plans_by_group in forward.reads:
        for group, plans in enumerate(plans_by_group):
            for access in (a for plan in plans for a in plan.read_before + plan.read_after):
                note(owners, step, group, access, access.seq.name)
    for write in forward.writes:
        if write.step >= steps[0]:
            note(writers, write.step, write.group, write.access, write.writer)

    reader, bad = None, None
    if forward.bad_read:
        reader, group, page = forward.bad_read
        bad = layout.groups[group].pool, page

    def distance(place: Place) -> tuple[object, ...]:
        """The bad page, then its reader's others, then the busiest."""
        is_readers = any(reader in names for names in owners[place].values())
        return place != bad, not is_readers, -len(owners[place]), place

    def cell(place: Place, step: int) -> Cell:
        misread_by = reader if place == bad and step == steps[-1] else None
        return Cell(step, _few(owners[place][step]), _few(writers[place][step]), misread_by)

    rows = []
    for place in sorted(sorted(owners.keys() | writers.keys(), key=distance)[:_MOST_PAGES]):
        cells = (cell(place, step) for step in steps)
        rows.append(Row(*place, [c for c in cells if c.owners or c.writers or c.misread_by]))
    return Timeline(steps, rows) if rows else None


def _few(names: list[str]) -> list[str]:
    extra = len(names) - _MOST_NAMES
    return names if extra <= 0 else [*names[:_MOST_NAMES], f"{extra} more"]
