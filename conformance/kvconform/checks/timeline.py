"""Who held and wrote each page in the steps before a failure."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kvconform.driver import events
from kvconform.driver.state import State
from kvconform.results import Cell, Row, Timeline

Place = tuple[int, int]
"""A pool and a page."""
Endings = Mapping[tuple[int, str], str]
"""Each release, suspension or preemption, by the step before it and the request's name."""
Names = dict[Place, dict[int, dict[str, None]]]
"""By page and step, the names of the requests that used the page, in order."""

_MOST_STEPS = _MOST_PAGES = 14
_MOST_NAMES = 4


class Logged(NamedTuple):
    """A past read or write."""

    step: int
    event: events.Read | events.Wrote


class BadRead(NamedTuple):
    reader: str
    group: int
    page: int
    writer: str | None = None
    written_in: int = -1


def timeline(
    state: State, history: Iterable[Logged], endings: Endings, bad_read: BadRead | None
) -> Timeline | None:
    steps = list(range(1, state.step + 1)[-_MOST_STEPS:])
    owners: Names = defaultdict(lambda: defaultdict(dict))
    writers: Names = defaultdict(lambda: defaultdict(dict))
    for step, event in history:
        names = writers if isinstance(event, events.Wrote) else owners
        writer = event.writer if isinstance(event, events.Wrote) else ""
        for access in event.accesses if step in steps else ():
            for page in set((access.slots // state.page_widths[event.group]).tolist()):
                place = state.layout.groups[event.group].pool, page
                names[place][step][writer or access.seq.name] = None
    reader, group, page, overwriter, written_in = bad_read or BadRead("", 0, -1)
    bad = state.layout.groups[group].pool, page

    def irrelevance(place: Place) -> tuple[object, ...]:
        """The misread page comes first, then its reader's other pages, then the busiest."""
        is_readers = any(reader in names for names in owners[place].values())
        return place != bad, not is_readers, -len(owners[place]), place

    def cell(place: Place, step: int) -> Cell:
        misread_by = reader if place == bad and step == steps[-1] else None
        overwritten_by = overwriter if (place, step) == (bad, written_in) else None
        holders = owners[place][step] | writers[place][step]
        calls = _few(*(endings[step, name] for name in holders if (step, name) in endings))
        names = _few(*owners[place][step]), _few(*writers[place][step])
        return Cell(step, *names, misread_by, overwritten_by, calls)

    shown = sorted(owners.keys() | writers.keys(), key=irrelevance)[:_MOST_PAGES]
    rows = []
    for place in sorted(shown):
        cells = (cell(place, step) for step in steps)
        rows.append(Row(*place, [c for c in cells if c.owners or c.writers or c.misread_by]))
    return Timeline(steps, rows) if rows else None


def _few(*names: str) -> list[str]:
    extra = len(names) - _MOST_NAMES
    return [*names[:_MOST_NAMES], f"{extra} more"] if extra > 0 else list(names)
