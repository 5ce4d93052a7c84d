"""The files of a trace as one stream of prompts."""

import heapq
import sys
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, count, islice
from pathlib import Path
from typing import get_args

from kvconform.driver.errors import NoVerdict
from kvconform.workloads.formats import Format, format_of
from kvconform.workloads.formats.mooncake import ContextMode
from kvconform.workloads.formats.ragpulse import LENGTH_FILES
from kvconform.workloads.formats.reader import Options, Turn
from kvconform.workloads.rows import Row, read_rows

_MOST_WARNINGS = 20


class Trace:
    """Can be read any number of times. It holds the open sessions, and a number for each piece."""

    def __init__(self, paths: Sequence[Path], options: Options) -> None:
        if options.context_mode not in (None, *get_args(ContextMode)):
            raise NoVerdict(f"--context-mode takes one of {', '.join(get_args(ContextMode))}.")
        self._files = [file for path in paths for file in _files_at(path)]
        self._options = options
        self._token_of: dict[Hashable, int] = defaultdict(count(1).__next__)
        self._warnings: dict[str, str] = {}

    def __iter__(self) -> Iterator[Turn]:
        """A row keeps its order, and open rows take turns by time. As one ends, the next begins."""
        rows = enumerate(self._rows())
        opening = islice(rows, min(self._options.sessions, sys.maxsize))
        waiting = [(0.0, order, 0.0, turns) for order, turns in opening]
        while waiting:
            now, order, began, turns = heapq.heappop(waiting)
            yield turns.popleft()
            if turns:
                heapq.heappush(waiting, (began + turns[0].seconds, order, began, turns))
            elif following := next(rows, None):
                heapq.heappush(waiting, (now, following[0], now, following[1]))

    def tokens(self, turn: Turn) -> list[int]:
        """A piece repeats a token of its own, so two that differ share not even a first one."""
        turns = [turn]
        while earlier := turns[-1].extends:
            turns.append(earlier)
        tokens: list[int] = []
        for name, length in chain.from_iterable(part.pieces for part in reversed(turns)):
            tokens += [self._token_of[name]] * length
        return tokens

    def sampled_token(self, turn: Turn) -> int:
        """No prompt has the token 0."""
        return self._token_of[turn.reply] if turn.reply else 0

    def warnings(self) -> list[str]:
        """Of the rows that have been read. Each is given once, with the first row that has it."""
        return [f"warning: {place}: {problem}." for problem, place in self._warnings.items()]

    def _warn(self, row: Row, problem: str) -> None:
        if len(self._warnings) >= _MOST_WARNINGS and problem not in self._warnings:
            problem = "further warnings are left out"
        self._warnings.setdefault(problem, row.place)

    def _rows(self) -> Iterator[deque[Turn]]:
        rows = chain.from_iterable(map(read_rows, self._files))
        if (first := next(rows, None)) is None:
            return
        format_ = format_of(first)
        self._warn_of_idle_options(first, format_)
        reader = format_.reader(self._options, self._warn)
        for row in chain([first], rows):
            if (other := format_of(row)) is not format_:
                raise row.error(
                    f"its format is {other.name}, and that of {first.place} is {format_.name}. "
                    "Replay each format on its own."
                )
            if turns := reader.read(row):
                yield deque(turns)

    def _warn_of_idle_options(self, row: Row, format_: Format) -> None:
        for name, given, default in zip(Options._fields, self._options, Options(), strict=True):
            if given != default and name not in format_.options:
                flag = name.replace("_", "-")
                self._warn(row, f"--{flag} has no effect on the {format_.name} format")


def _files_at(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.exists():
        raise NoVerdict(f"cannot read {path}: No such file or directory")
    if not path.is_dir():
        raise NoVerdict(f"{path} is no regular file. A trace is read more than once.")
    if files := sorted(filter(_holds_rows, path.iterdir())):
        return files
    raise NoVerdict(f"the folder {path} has no trace: no .json or .jsonl file, gzipped or not.")


def _holds_rows(path: Path) -> bool:
    name = path.name.lower().removesuffix(".gz")
    is_json = name.endswith((".json", ".jsonl"))
    return is_json and not name.startswith(".") and name not in LENGTH_FILES and path.is_file()
