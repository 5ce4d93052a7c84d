"""The trace formats. None has text: each names the pieces of which its prompts are made."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kvconform.perf.workloads.formats.agentic import Agentic
from kvconform.perf.workloads.formats.bailian import Bailian
from kvconform.perf.workloads.formats.dynamo import Dynamo, event_in
from kvconform.perf.workloads.formats.mooncake import Mooncake
from kvconform.perf.workloads.formats.ragpulse import RagPulse
from kvconform.perf.workloads.formats.reader import Reader
from kvconform.perf.workloads.rows import Row


class Format(NamedTuple):
    name: str
    fits: Callable[[Mapping[str, Any]], object]
    reader: type[Reader]
    options: tuple[str, ...]
    """The fields of `Options` that mean something to it."""
    seconds_per_unit: float = 1
    """The unit of its times, in seconds."""


_MILLISECOND = 0.001
FORMATS = (  # A row is of the first that it fits.
    Format(
        "agentic",
        lambda row: "requests" in row,
        Agentic,
        ("hash_block", "sessions", "subagent_times", "subagent_ids"),
    ),
    Format("Dynamo", event_in, Dynamo, ("hash_block",), _MILLISECOND),
    Format("RAGPulse", lambda row: isinstance(row.get("hash_ids"), dict), RagPulse, ()),
    Format("Bailian", lambda row: "chat_id" in row, Bailian, ("hash_block",)),
    Format(
        "Mooncake",
        lambda row: row.keys() & {"input_length", "input_tokens", "hash_ids"},
        Mooncake,
        ("hash_block", "context_mode", "sessions"),
        _MILLISECOND,
    ),
)


def format_of(row: Row) -> Format:
    if found := next((format_ for format_ in FORMATS if format_.fits(row.fields)), None):
        return found
    if text := row.fields.keys() & {"messages", "text_input", "payload"}:
        raise row.error(f"{min(text)} is text. A trace gives input_length and hash_ids instead")
    if row.fields.get("schema") == "dynamo.agentic_mooncake":
        raise row.error(
            "dynamo.agentic_mooncake is a graph of dependencies, whose order depends on the "
            "server's speed. Replay the recording that it was made from instead"
        )
    raise row.error(
        "this is no Mooncake, Bailian or RAGPulse row, which has input_length, no agentic one, "
        "which has requests, and no event of Dynamo's, which has event_type"
    )
