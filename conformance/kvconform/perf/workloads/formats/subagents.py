"""When each request of a kv-cache-tester session arrives, its sub-agents' requests included."""

from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal, NamedTuple

from pydantic import Field

from kvconform.perf.workloads.formats.reader import Fields, Id, Length, PromptLength, Time
from kvconform.perf.workloads.rows import Row

SubagentTimes = Literal["absolute", "relative"]
"""Whether a sub-agent's times count from the start of its session, or from its own."""

_ROUNDING_SECONDS = 0.01


class Entry(Fields):
    """A request, or a sub-agent with requests of its own."""

    harmless: ClassVar = {
        *("type", "input_types", "output_types", "stop", "api_time", "think_time", "ttft"),
        *("agent_id", "subagent_type", "total_tokens", "tool_use_count", "status"),
        *("models", "tool_tokens", "system_tokens"),
    }
    t: Time | None = None
    duration_ms: Time | None = None
    model: str | None = None
    length: PromptLength | None = Field(None, alias="in")
    out: Length = 0
    hash_ids: list[Id] = Field(default_factory=list)
    requests: list["Entry"] | None = None


class TimedRequest(NamedTuple):
    request: Entry
    conversation: str
    seconds: float
    """Since the start of the session."""


def timed_requests(
    row: Row, entries: Sequence[Entry], session: str, stated: str | None
) -> list[TimedRequest]:
    """A session's requests in order of arrival. `stated` is the value of `--subagent-times`."""
    is_relative = _has_relative_times(row, entries, stated)
    timed = _flatten(entries, session, start=0, is_relative=is_relative)
    return sorted(timed, key=lambda request: request.seconds)


def walk(entries: Sequence[Entry]) -> Iterator[Entry]:
    for entry in entries:
        yield entry
        yield from walk(entry.requests or ())


def _has_relative_times(row: Row, entries: Sequence[Entry], stated: str | None) -> bool:
    """kv-cache-tester's files have relative times, and later captures absolute ones."""
    # For a sub-agent that begins at 0, the two readings agree.
    subagents = [entry for entry in walk(entries) if entry.t and _inner_times(entry)]
    implied = {_implied_basis(subagent) for subagent in subagents}
    if "relative" in implied:
        if stated == "absolute":
            raise row.error("a sub-agent's request precedes it, so its times are not absolute")
        return True
    if stated:
        return stated == "relative"
    if implied == {None}:
        raise row.error(
            "its sub-agents' times may count from the session's start, or from each sub-agent's "
            "own. Pass --subagent-times=absolute or --subagent-times=relative."
        )
    return False


def _implied_basis(subagent: Entry) -> SubagentTimes | None:
    """Whether this sub-agent's times look absolute or relative, or None if they may be either."""
    start, times = subagent.t or 0, _inner_times(subagent)
    if min(times) < start - _ROUNDING_SECONDS:
        return "relative"
    if min(times) <= start + _ROUNDING_SECONDS:
        return "absolute"
    if subagent.duration_ms and max(times) > subagent.duration_ms / 1000:
        return "absolute"  # As a relative time, the last would lie after the sub-agent's end.
    return None


def _inner_times(entry: Entry) -> list[float]:
    return [inner.t for inner in entry.requests or () if inner.t is not None]


def _flatten(
    entries: Sequence[Entry], conversation: str, *, start: float, is_relative: bool
) -> Iterator[TimedRequest]:
    seconds = start
    for index, entry in enumerate(entries):
        if entry.t is not None:
            seconds = start + entry.t if is_relative else entry.t
        if entry.requests is None:
            yield TimedRequest(entry, conversation, seconds)
        else:
            name = f"{conversation}/{index}"
            yield from _flatten(entry.requests, name, start=seconds, is_relative=is_relative)
