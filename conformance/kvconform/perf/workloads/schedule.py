"""The order in which a trace's requests arrive. Serving one is taken to need no time."""

import heapq
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from math import inf
from typing import NamedTuple

from kvconform.perf.workloads.prompts import Prompt


class Turn(NamedTuple):
    """One request of a trace."""

    prompt: Prompt
    output: int
    time: float
    """In its format's unit. Without timestamps, it counts from the start of its session.

    In a `Trace` it is in seconds, and counts from the first request.
    """
    conversation: str | None = None
    session: str | None = None
    """What `--sessions` counts. With `None`, the request is a session by itself."""
    reply: int = 0
    """The token that its output repeats. No prompt has the token 0."""
    is_subagent: bool = False


class _Next(NamedTuple):
    """An open session, in the order of its next request's arrival."""

    arrival: float
    position: int
    """That request's position in the trace. It decides between equal arrivals."""
    shift: float
    """How much later than its recorded times the session runs."""
    later: deque[int]
    """The positions of its other requests."""


def in_arrival_order(
    turns: Sequence[Turn], *, has_timestamps: bool, most_open: int | None
) -> list[Turn]:
    """`turns` are as in the trace, except that those of a session are sorted by time."""
    if most_open:
        return list(_interleaved(turns, has_timestamps, most_open))
    if has_timestamps:
        return sorted(turns, key=lambda turn: turn.time)
    return list(turns)


def on_one_clock(turns: Iterable[Turn], seconds_per_unit: float) -> Iterator[Turn]:
    """Give each turn its seconds since the first.

    Where times go back, as they do when a session counts from its own start, no time passes.
    """
    seconds, previous = 0.0, inf
    for turn in turns:
        seconds += max(0, turn.time - previous) * seconds_per_unit
        previous = turn.time
        yield turn._replace(time=seconds)


def _interleaved(turns: Sequence[Turn], has_timestamps: bool, most_open: int) -> Iterator[Turn]:
    """A session begins once there is a place for it, and not before its timestamp."""
    sessions = _sessions(turns)
    if has_timestamps:
        sessions.sort(key=lambda positions: turns[positions[0]].time)
    unopened = deque(sessions)
    waiting: list[_Next] = []
    now = -inf if has_timestamps else 0.0
    while unopened or waiting:
        while unopened and len(waiting) < most_open:
            positions = unopened.popleft()
            first = positions.popleft()
            recorded = turns[first].time
            begins = max(now, recorded) if has_timestamps else now
            heapq.heappush(waiting, _Next(begins, first, begins - recorded, positions))
        now, position, shift, later = heapq.heappop(waiting)
        yield turns[position]._replace(time=now)
        if later:
            following = later.popleft()
            heapq.heappush(waiting, _Next(turns[following].time + shift, following, shift, later))


def _sessions(turns: Sequence[Turn]) -> list[deque[int]]:
    """For each session, the positions of its requests."""
    sessions: dict[Hashable, deque[int]] = defaultdict(deque)
    for position, turn in enumerate(turns):
        sessions[turn.session or position].append(position)
    return list(sessions.values())
