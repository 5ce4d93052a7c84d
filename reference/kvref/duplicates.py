"""Tracks the requests that hold duplicates of cached pages.

Two requests that compute the same prefix at the same time each have pages for it. The first to
commit puts its pages in the prefix tree. The second cannot merge its duplicates with those while
they are locked, so it waits here, and offers its pages again once they are unlocked.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

from kvref.group import Group
from kvref.pages import Pages
from kvref.request import Request
from kvref.tree import Duplicates


class MergeWaiters:
    """Records which requests wait for which cached pages to be unlocked.

    Of each run of cached pages, a request waits only for the last, which would be evicted first.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = groups
        self._waiting: list[dict[int, OrderedDict[Request, None]]] = [{} for _ in groups]
        """For each group and page, the requests that wait for it, in order of arrival."""
        self.awaited: dict[Request, set[tuple[int, int]]] = {}
        """For each waiting request, the pages that it waits for, as `(group index, page)`."""

    def wait(self, request: Request, duplicates: Iterable[Duplicates] = ()) -> None:
        """Make the request wait for these cached pages, and no longer for any earlier ones."""
        for group_index, page in self.awaited.pop(request, ()):
            waiting = self._waiting[group_index]
            del waiting[page][request]
            if not waiting[page]:
                del waiting[page]

        for group, pages in duplicates:
            last_page = pages.item(-1)
            awaited = self.awaited.setdefault(request, set())
            awaited.add((group.index, last_page))
            queue = self._waiting[group.index].setdefault(last_page, OrderedDict())
            queue[request] = None

    def wait_like(self, parent: Request, child: Request) -> None:
        """Make a fork wait for the same pages as its parent, whose duplicates it shares."""
        for group_index, page in self.awaited.get(parent, ()):
            awaited = self.awaited.setdefault(child, set())
            awaited.add((group_index, page))
            self._waiting[group_index][page][child] = None

    def waiting_for(self, table: Pages) -> Iterator[Request]:
        """Yield the requests that wait for a page in `table`, until one has locked that page.

        The caller must offer each request's pages to the tree before it asks for the next. That
        calls `wait`, which takes the request out of the page's queue or moves it to the back.
        """
        for group, waiting in zip(self._groups, self._waiting, strict=True):
            if not waiting:
                continue
            awaited_pages = waiting.keys() & table[group.index].tolist()
            for page in sorted(awaited_pages):
                # The queue changes meanwhile. Counting first gives each request one turn at most.
                turns = len(waiting.get(page, ()))
                for _ in range(turns):
                    if page not in waiting:
                        break
                    if group.pool.locks[page] and group.pool.cached[page]:
                        break
                    first_in_queue = next(iter(waiting[page]))
                    yield first_in_queue
