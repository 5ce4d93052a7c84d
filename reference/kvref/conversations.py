"""The `per_conversation` policy: a turn's window pages and state are freed once it is outdated."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvref.config import BlockReuseConfig
from kvref.errors import InvalidRequestError
from kvref.group import Group
from kvref.keys import ReuseScope
from kvref.matching import Match
from kvref.notices import Notice
from kvref.pages import present
from kvref.request import Request
from kvref.tree import PrefixTree


class CommittedBlockRecord:
    """Lists the window pages and the state needed to resume where a request has committed.

    A record locks nothing. Its pages are evicted after other idle pages of the same priority, and
    a page that is evicted no longer counts as listed.
    """

    def __init__(self, tree: PrefixTree, groups: Sequence[Group], stored: Match) -> None:
        self._tree = tree
        self._released = False
        self._listed = []
        """Each group with its listed pages, and the generations that those had when listed."""
        for group, row in zip(groups, stored.table, strict=True):
            # Permanent blocks, such as all those of full attention, serve later turns too. They
            # are not listed, so releasing the record leaves them cached.
            stale = group.stale(group.kind.earliest_resume(stored.length))
            first = max(stale.stop, group.permanent_blocks)
            pages = present(row[first:])
            if len(pages):
                group.pool.retain(pages)
                self._listed.append((group, pages, group.pool.generations[pages]))

    def release(self) -> None:
        """Free each listed page that no other record lists and no request holds."""
        if self._released:
            raise InvalidRequestError("this record has been released already")
        self._released = True
        for group, listed, generations in self._listed:
            pool = group.pool
            # A page of another generation has left the tree since, and may have other contents.
            pages = listed[pool.generations[listed] == generations]
            pool.retained[pages] -= 1
            is_unwanted = (pool.retained[pages] == 0) & (pool.locks[pages] == 0)
            unwanted = pages[is_unwanted]
            if len(unwanted):
                self._tree.remove(group, unwanted)


class _Turn(NamedTuple):
    record: CommittedBlockRecord
    tokens: bytes
    """The turn's committed tokens as a key of the tree. Empty without `drop_extended_turns`."""


@dataclass
class _Conversation:
    active: Request | None = None
    """The request of the current turn, from its admission until its prefill ends."""
    turns: list[_Turn] = field(default_factory=list)
    """The latest turns that have left a record, oldest first."""


class Conversations:
    """Tracks each conversation's active turn and the records of its last turns."""

    def __init__(
        self, config: BlockReuseConfig, capacity: int, notify: Callable[[Notice], None]
    ) -> None:
        """Beyond `capacity` conversations, the one whose last turn began earliest is closed."""
        self._max_turns = config.max_num_turns
        self._drops_extended = config.drop_extended_turns
        self._capacity = capacity
        self._notify = notify
        self._open: OrderedDict[tuple[ReuseScope, str], _Conversation] = OrderedDict()

    def begin_turn(self, name: str, request: Request) -> None:
        """Make the request the conversation's active turn, unless another is still in prefill."""
        key = self._key(request.scope, name)
        conversation = self._open.setdefault(key, _Conversation())
        if conversation.active:
            message = (
                f"conversation {name!r}: request {request.id!r} overlaps the prefill of request "
                f"{conversation.active.id!r}, so it runs without being tracked as a turn"
            )
            self._notify(Notice("overlap", message))
            return
        conversation.active = request
        request.conversation = name
        self._open.move_to_end(key)
        if len(self._open) > self._capacity:
            least_recent = next(iter(self._open))
            self.close(*least_recent)

    def end_turn(self, request: Request, record: CommittedBlockRecord | None) -> None:
        """End the request's turn, if it is an active one, and keep its record.

        `record` is `None` if the prefill was cancelled, or left nothing to resume from.
        """
        name = request.conversation
        if name is None:
            return
        key = self._key(request.scope, name)
        conversation = self._open[key]
        conversation.active = None
        request.conversation = None
        if record:
            self._add_turn(conversation.turns, request, record)
        if not conversation.turns:
            del self._open[key]

    def close_all(self) -> None:
        for scope, name in list(self._open):
            self.close(scope, name)

    def close(self, scope: ReuseScope, name: str) -> None:
        """Release a conversation's records, if it is open. Its active request runs on untracked."""
        conversation = self._open.pop(self._key(scope, name), None)
        if conversation is None:
            return
        if conversation.active:
            conversation.active.conversation = None
        for turn in conversation.turns:
            turn.record.release()

    def _key(self, scope: ReuseScope, name: str) -> tuple[ReuseScope, str]:
        """Return a conversation's key. It has the scope, as two tenants may choose the same id."""
        return scope, name

    def _add_turn(self, turns: list[_Turn], request: Request, record: CommittedBlockRecord) -> None:
        """Add the request's turn, and release the records of the turns that it outdates.

        The new record lists its pages already, so a page that it shares with an old one is kept.
        """
        tokens = b""
        if self._drops_extended:
            tokens = request.root[1] + bytes(request.key(request.committed))
            for extended in [turn for turn in turns if tokens.startswith(turn.tokens)]:
                turns.remove(extended)
                extended.record.release()
        turns.append(_Turn(record, tokens))
        if len(turns) > self._max_turns:
            oldest = turns.pop(0)
            oldest.record.release()
