"""kv-cache-tester's rows: each is a session, with its requests and its sub-agents."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from kvconform.workloads.formats.reader import (
    Fields,
    Id,
    Length,
    Options,
    Piece,
    PromptLength,
    Reader,
    Turn,
)
from kvconform.workloads.rows import Row


class _Entry(Fields):
    """A request, or a sub-agent with requests of its own."""

    harmless: ClassVar = {
        *("type", "input_types", "output_types", "stop", "api_time", "think_time", "ttft"),
        *("agent_id", "subagent_type", "duration_ms", "total_tokens", "tool_use_count", "status"),
        *("models", "tool_tokens", "system_tokens"),
    }
    t: Annotated[float, Field(allow_inf_nan=False)] = 0
    model: str | None = None
    length: PromptLength | None = Field(None, alias="in")
    out: Length = 0
    hash_ids: list[Id] = Field(default_factory=list)
    requests: list["_Entry"] | None = None


class _Session(Fields):
    harmless: ClassVar = {"models", "totals"}
    id: Id
    block_size: PromptLength | None = None
    hash_id_scope: Literal["local", "global"] = "local"
    tool_tokens: int | None = None
    system_tokens: int | None = None
    requests: list[_Entry]


class Agentic(Reader):
    def __init__(self, options: Options, warn: Callable[[Row, str], None]) -> None:
        super().__init__(options, warn)
        self._ids: set[Id] = set()
        self._models: dict[Id | None, str] = {}

    def read(self, row: Row) -> list[Turn]:
        """Only whole blocks have ids, so the rest of a prompt is taken to be the beginning of the
        block that the next request to go further has there."""
        session = self._session(row)
        block = self.choose(row, "block_size", session.block_size, self.options.hash_block) or 64
        owner = None if session.hash_id_scope == "global" else session.id
        requests = list(self._flatten(row, session.requests, f"session {session.id}", 0))
        successors: dict[Id | None, Id] = {}
        turns = []
        for request, conversation, seconds in reversed(requests):
            if request.length is None:
                raise row.error(f"a request of {conversation} has no `in`")
            if request.model and self._models.setdefault(owner, request.model) != request.model:
                self.warn(row, "requests differ in model, but are replayed on one cache")
            ids, (blocks, rest) = request.hash_ids, divmod(request.length, block)
            if len(ids) != blocks:
                raise row.error(
                    f"{request.length} tokens take {blocks} hash_ids of {block}, "
                    f"and a request of {conversation} has {len(ids)}"
                )
            pieces: list[Piece] = [((owner, name), block) for name in ids]
            if rest:
                last = ids[-1] if ids else None
                known = last in successors
                name = (owner, successors[last]) if known else (session.id, last, "rest")
                pieces.append((name, rest))
            successors.update(zip([None, *ids], ids, strict=False))
            turns.append(Turn(pieces, request.length, request.out, conversation, seconds))
        return turns[::-1]

    def _session(self, row: Row) -> _Session:
        session = row.read_as(_Session)
        self.warn_of_unread(row, session)
        has_preamble = session.tool_tokens or session.system_tokens
        if session.id in self._ids:
            self.warn(row, "an earlier session has the same id, and is taken to be the same one")
        elif self._ids and has_preamble and session.hash_id_scope == "local":
            self.warn(row, "ids are local, so sessions share no tool_tokens or system_tokens")
        self._ids.add(session.id)
        return session

    def _flatten(
        self, row: Row, entries: Sequence[_Entry], conversation: str, start: float
    ) -> Iterator[tuple[_Entry, str, float]]:
        for index, entry in enumerate(entries):
            self.warn_of_unread(row, entry)
            seconds = start + entry.t
            if entry.requests is None:
                yield entry, conversation, seconds
            else:
                yield from self._flatten(row, entry.requests, f"{conversation}/{index}", seconds)
