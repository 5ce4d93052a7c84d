"""Requests that have their own copies of cached pages, as another request held those."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

from kvref.group import Group
from kvref.pages import Pages
from kvref.request import Request
from kvref.tree import Duplicates


class Twins:
    """Each waits for the last page of a run, which is the first to be evicted once it is idle."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = groups
        self._waiting: list[dict[int, OrderedDict[Request, None]]] = [{} for _ in groups]
        self.awaited: dict[Request, set[tuple[int, int]]] = {}

    def wait(self, request: Request, duplicates: Iterable[Duplicates] = ()) -> None:
        """For these, in place of any earlier ones."""
        for index, page in self.awaited.pop(request, ()):
            del self._waiting[index][page][request]
            if not self._waiting[index][page]:
                del self._waiting[index][page]
        for group, pages in duplicates:
            self.awaited.setdefault(request, set()).add((group.index, page := pages.item(-1)))
            self._waiting[group.index].setdefault(page, OrderedDict())[request] = None

    def wait_like(self, parent: Request, child: Request) -> None:
        """A fork shares its parent's copies, and may be the first to end."""
        for index, page in self.awaited.get(parent, ()):
            self.awaited.setdefault(child, set()).add((index, page))
            self._waiting[index][page][child] = None

    def heirs(self, table: Pages) -> Iterator[Request]:
        """Those that wait for one of these pages, in turn, until one has come to hold it."""
        for group, waiting in zip(self._groups, self._waiting, strict=True):
            for page in sorted(waiting.keys() & table[group.index].tolist()) if waiting else ():
                for _ in range(len(waiting.get(page, ()))):
                    if page not in waiting or (group.pool.locks[page] and group.pool.cached[page]):
                        break
                    yield next(iter(waiting[page]))
