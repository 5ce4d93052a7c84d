"""A trace file as a stream of prompts, and what can be known of it without a manager."""

import heapq
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from kvconform.driver.errors import NoVerdict
from kvconform.workloads.formats import Reader, Turn, reader_for
from kvconform.workloads.rows import read_rows


class Trace:
    """Can be read any number of times. It holds `sessions` rows, and a number for each piece."""

    def __init__(self, path: Path, sessions: int = 1) -> None:
        if path.exists() and not path.is_file():
            raise NoVerdict(f"{path} is no regular file. A trace is read more than once.")
        self.path, self._sessions = path, sessions
        self._token_of: dict[Hashable, int] = defaultdict(count(1).__next__)

    def __iter__(self) -> Iterator[Turn]:
        """A row keeps its order, and open rows take turns by time. As one ends, the next begins."""
        rows = enumerate(self._rows())
        waiting = [(0.0, order, 0.0, turns) for order, turns in islice(rows, self._sessions)]
        while waiting:
            now, order, began, turns = heapq.heappop(waiting)
            yield turns.popleft()
            if turns:
                heapq.heappush(waiting, (began + turns[0].seconds, order, began, turns))
            elif following := next(rows, None):
                heapq.heappush(waiting, (now, following[0], now, following[1]))

    def tokens(self, turn: Turn) -> list[int]:
        """A piece repeats a token of its own, so two that differ share not even a first one."""
        tokens: list[int] = []
        for name, length in turn.pieces:
            tokens += [self._token_of[name]] * length
        return tokens

    def _rows(self) -> Iterator[deque[Turn]]:
        read: Reader | None = None
        for row in read_rows(self.path):
            read = read or reader_for(row)
            if turns := read(row):
                yield deque(turns)


class Survey(NamedTuple):
    requests: int
    input_tokens: int
    output_tokens: int
    longest: int
    """The most tokens in one request, its output included."""
    ceiling: int
    """How many tokens a cache could reuse if it kept every token of every prompt."""


def survey(turns: Iterable[Turn]) -> Survey:
    requests = inputs = outputs = longest = ceiling = 0
    seen = _Prefixes()
    for turn in turns:
        requests, inputs, outputs = requests + 1, inputs + turn.length, outputs + turn.output
        longest = max(longest, turn.length + turn.output)
        ceiling += min(seen.add(turn), turn.length - 1)
    if not requests:
        raise NoVerdict("the trace has no requests")
    return Survey(requests, inputs, outputs, longest, ceiling)


class _Prefixes:
    """A trie of pieces. Two prompts go on together only after equal amounts of the same piece."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[int, Hashable, int], int] = {}
        self._most: dict[tuple[int, Hashable], int] = {}

    def add(self, turn: Turn) -> int:
        """Returns how many of its leading tokens an earlier prompt had."""
        node = shared = 0
        for name, length in turn.pieces:
            if (node, name, length) in self._nodes:
                shared += length
            else:
                most = self._most.get((node, name), 0)
                shared += min(most, length)
                self._most[node, name] = max(most, length)
                self._nodes[node, name, length] = len(self._nodes) + 1
            node = self._nodes[node, name, length]
        return shared
