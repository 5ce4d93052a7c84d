"""Reads the files of a trace into one list of requests."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple, get_args

from kvconform.driver.errors import NoVerdict
from kvconform.perf.workloads.files import rows_of
from kvconform.perf.workloads.formats import Format, format_of
from kvconform.perf.workloads.formats.mooncake import ContextMode
from kvconform.perf.workloads.formats.reader import Options, Reader
from kvconform.perf.workloads.formats.subagents import SubagentTimes
from kvconform.perf.workloads.rows import Row
from kvconform.perf.workloads.schedule import Turn, in_arrival_order, on_one_clock


class Trace(NamedTuple):
    turns: Sequence[Turn]
    """In the order of their arrival."""
    warnings: Sequence[str]
    has_unknown_overlap: bool
    """Whether neither the trace nor the options say which sessions run at the same time."""


def read_trace(files: Iterable[Path], options: Options) -> Trace:
    """Raises `NoVerdict`, with the file and line, for what cannot be replayed."""
    _check(options)
    rows = rows_of(files)
    first = next(rows, None)
    if first is None:
        raise NoVerdict("the trace has no requests")
    format_ = format_of(first)
    reader = format_.reader(options)
    _warn_of_unused_options(reader, first, format_)
    for row in chain([first], rows):
        other = format_of(row)
        if other is not format_:
            raise row.error(
                f"its format is {other.name}, and that of {first.place} is {format_.name}. "
                "Replay each format on its own."
            )
        reader.read(row)
    turns = reader.finish()
    if not turns:
        raise NoVerdict("the trace has no requests")
    is_scheduled = reader.has_timestamps or options.sessions is not None
    turns = in_arrival_order(
        turns, has_timestamps=reader.has_timestamps, most_open=options.sessions
    )
    return Trace(
        list(on_one_clock(turns, format_.seconds_per_unit)),
        [f"warning: {place}: {problem}." for problem, place in reader.warnings.items()],
        has_unknown_overlap=not is_scheduled and _could_overlap(turns),
    )


def _could_overlap(turns: Sequence[Turn]) -> bool:
    turn_counts = Counter(turn.session for turn in turns if turn.session)
    return len(turn_counts) > 1 and max(turn_counts.values()) > 1


def _check(options: Options) -> None:
    if options.context_mode not in (None, *get_args(ContextMode)):
        raise NoVerdict(f"--context-mode takes one of {', '.join(get_args(ContextMode))}.")
    if options.subagent_times not in (None, *get_args(SubagentTimes)):
        raise NoVerdict(f"--subagent-times takes {' or '.join(get_args(SubagentTimes))}.")
    if options.subagent_ids not in (None, "own", "parent"):
        raise NoVerdict("--subagent-ids takes own or parent.")


def _warn_of_unused_options(reader: Reader, row: Row, format_: Format) -> None:
    for name, value in reader.options._asdict().items():
        if value is not None and name not in format_.options:
            flag = name.replace("_", "-")
            reader.warn(row, f"--{flag} has no effect on the {format_.name} format")
