"""Turns of a conversation, whose window pages and state are freed as soon as they are outdated."""

from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kvref.errors import InvalidRequestError
from kvref.group import Group
from kvref.matching import Match
from kvref.notices import Notice
from kvref.pages import present
from kvref.request import Request
from kvref.tree import PrefixTree


class CommittedBlockRecord:
    """The window pages and the state with which a request can resume where another committed.

    It pins nothing. Listed pages are evicted after other idle pages, and then drop out of it.
    """

    def __init__(self, tree: PrefixTree, groups: Sequence[Group], stored: Match) -> None:
        self._tree = tree
        self._released = False
        self._listed = []
        for group, row in zip(groups, stored.table, strict=True):
            stale = group.stale(group.kind.earliest_resume(stored.length))
            if len(pages := present(row[max(stale.stop, group.permanent_blocks) :])):
                group.pool.retain(pages)
                self._listed.append((group, pages, group.pool.generations[pages]))

    def release(self) -> None:
        """Free each listed page that no other record lists and no request holds."""
        if self._released:
            raise InvalidRequestError("this record has been released already")
        self._released = True
        for group, listed, generations in self._listed:
            pool = group.pool
            pages = listed[pool.generations[listed] == generations]
            pool.retained[pages] -= 1
            if len(unwanted := pages[(pool.retained[pages] == 0) & (pool.locks[pages] == 0)]):
                self._tree.remove(group, unwanted)


@dataclass
class _Conversation:
    active: Request | None = None
    records: deque[CommittedBlockRecord] = field(default_factory=deque)


class Conversations:
    """Tracks each conversation's active turn and its last `max_turns` records."""

    def __init__(self, max_turns: int, capacity: int, notify: Callable[[Notice], None]) -> None:
        """Beyond `capacity` conversations, the one that has been silent longest is closed."""
        self._max_turns = max_turns
        self._capacity = capacity
        self._notify = notify
        self._open: OrderedDict[str, _Conversation] = OrderedDict()

    def begin_turn(self, name: str, request: Request) -> None:
        conversation = self._open.setdefault(name, _Conversation())
        if conversation.active:
            message = (
                f"conversation {name!r}: request {request.id!r} overlaps the prefill of request "
                f"{conversation.active.id!r}, so it runs without being tracked as a turn"
            )
            self._notify(Notice("overlap", message))
            return
        conversation.active, request.conversation = request, name
        self._open.move_to_end(name)
        if len(self._open) > self._capacity:
            self.close(next(iter(self._open)))

    def end_turn(self, request: Request, record: CommittedBlockRecord | None) -> None:
        """The active request's prefill has ended, or has been cancelled and left no record."""
        if (name := request.conversation) is None:
            return
        conversation = self._open[name]
        conversation.active = request.conversation = None
        if record:
            conversation.records.append(record)
        if len(conversation.records) > self._max_turns:
            conversation.records.popleft().release()
        if not conversation.records:
            del self._open[name]

    def close_all(self) -> None:
        for name in list(self._open):
            self.close(name)

    def close(self, name: str) -> None:
        conversation = self._open.pop(name, _Conversation())
        if conversation.active:
            conversation.active.conversation = None
        for record in conversation.records:
            record.release()
