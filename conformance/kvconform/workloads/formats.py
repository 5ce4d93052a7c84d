"""The trace formats. None has text: each names the pieces of which its prompts are made."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, create_model

from kvconform.driver.errors import NoVerdict
from kvconform.workloads.rows import Row, read_rows

LONGEST_REQUEST = 2**24

Id = int | str
Length = Annotated[int, Field(ge=0, le=LONGEST_REQUEST)]
PromptLength = Annotated[int, Field(ge=1, le=LONGEST_REQUEST)]
Piece = tuple[Hashable, int]
"""The name of some content, and how many of its leading tokens a prompt has."""


class Turn(NamedTuple):
    """One request of a trace."""

    pieces: Sequence[Piece]
    length: int
    output: int
    conversation: str | None = None
    seconds: float = 0
    """Since the first request of its row."""


Reader = Callable[[Row], list[Turn]]


def reader_for(first: Row) -> Reader:
    """The first row of a trace tells its format."""
    if "requests" in first.fields:
        return _agentic
    if isinstance(first.fields.get("hash_ids"), dict):
        return _RagPulse(first.path.parent)
    if "hash_ids" in first.fields:
        return _mooncake
    raise first.error(
        "this is no Mooncake or RAGPulse row, which has hash_ids, and no agentic one, "
        "which has requests"
    )


class _MooncakeRow(BaseModel):
    input_length: PromptLength
    output_length: Length = 0
    hash_ids: list[Id]


def _mooncake(row: Row) -> list[Turn]:
    """An id for every 512 tokens. The last may stand for fewer."""
    request = row.read_as(_MooncakeRow)
    length, ids = request.input_length, request.hash_ids
    sizes = [min(512, length - start) for start in range(0, length, 512)]
    if len(ids) != len(sizes):
        raise row.error(f"{length} tokens take {len(sizes)} hash_ids of 512, not {len(ids)}")
    return [Turn(list(zip(ids, sizes, strict=True)), length, request.output_length)]


class _RagPulseRow(BaseModel):
    input_length: PromptLength
    output_length: Length = 0
    session_id: Id | None = None
    hash_ids: dict[str, list[Id]]


class _RagPulse:
    """Files beside the trace give the length of each piece."""

    _PARTS = (  # In the order of a prompt: the key in a row, its file, and the id's field there.
        ("sys_prompt", "1_sys_prompt", "sys_prompt_id"),
        ("passages_ids", "2_passages", "passage_id"),
        ("history", "3_history", "history_id"),
        ("web_search", "5_web_search", "web_search_id"),
        ("user_input", "4_user_input", "user_input_id"),
    )

    def __init__(self, folder: Path) -> None:
        self._lengths = {part: self._read(folder, stem, key) for part, stem, key in self._PARTS}

    def __call__(self, row: Row) -> list[Turn]:
        request = row.read_as(_RagPulseRow)
        if unknown := request.hash_ids.keys() - self._lengths.keys():
            raise row.error(f"hash_ids has the unknown part {min(unknown)!r}")
        pieces: list[Piece] = []
        for part, lengths in self._lengths.items():
            for name in request.hash_ids.get(part, ()):
                if name not in lengths:
                    raise row.error(f"hash_ids.{part}: no file gives the length of {name!r}")
                pieces.append(((part, name), lengths[name]))
        length, named = request.input_length, sum(size for _, size in pieces)
        if named > length:
            raise row.error(f"its pieces have {named} tokens, and input_length is {length}")
        pieces.append(("template", length - named))
        session = None if request.session_id in (None, "") else f"session {request.session_id}"
        return [Turn([p for p in pieces if p[1]], length, request.output_length, session)]

    @staticmethod
    def _read(folder: Path, stem: str, key: str) -> dict[Id, int]:
        paths = (folder / f"{stem}.jsonl", folder / f"{stem}.jsonl.gz")
        if (path := next(filter(Path.exists, paths), None)) is None:
            raise NoVerdict(f"a RAGPulse trace needs {paths[0]}, gzipped or not, beside it")
        model = create_model("Piece", id=(Id, Field(alias=key)), token_length=(Length, ...))
        pieces: Iterator[Any] = (row.read_as(model) for row in read_rows(path))
        return {piece.id: piece.token_length for piece in pieces}


class _AgenticEntry(BaseModel):
    """A request, or a sub-agent with requests of its own."""

    t: Annotated[float, Field(allow_inf_nan=False)] = 0
    length: PromptLength | None = Field(None, alias="in")
    out: Length = 0
    hash_ids: list[Id] = []
    requests: list["_AgenticEntry"] | None = None


class _AgenticRow(BaseModel):
    id: Id
    block_size: PromptLength = 64
    hash_id_scope: str = "local"
    requests: list[_AgenticEntry]


def _agentic(row: Row) -> list[Turn]:
    """A session. Only whole blocks have ids, so the rest of a prompt is taken to be the beginning
    of the block that the next request to go further has there."""
    session = row.read_as(_AgenticRow)
    owner = None if session.hash_id_scope == "global" else session.id
    requests = list(_flatten(session.requests, f"session {session.id}", 0))
    successors: dict[Id | None, Id] = {}
    turns = []
    for request, conversation, seconds in reversed(requests):
        if request.length is None:
            raise row.error(f"a request of {conversation} has no `in`")
        ids, (blocks, rest) = request.hash_ids, divmod(request.length, session.block_size)
        if len(ids) != blocks:
            raise row.error(
                f"{request.length} tokens take {blocks} hash_ids of {session.block_size}, "
                f"and a request of {conversation} has {len(ids)}"
            )
        pieces: list[Piece] = [((owner, name), session.block_size) for name in ids]
        if rest:
            last = ids[-1] if ids else None
            name = (owner, successors[last]) if last in successors else (session.id, last, "rest")
            pieces.append((name, rest))
        successors.update(zip([None, *ids], ids, strict=False))
        turns.append(Turn(pieces, request.length, request.out, conversation, seconds))
    return turns[::-1]


def _flatten(
    entries: Sequence[_AgenticEntry], conversation: str, start: float
) -> Iterator[tuple[_AgenticEntry, str, float]]:
    for index, entry in enumerate(entries):
        if entry.requests is None:
            yield entry, conversation, start + entry.t
        else:
            yield from _flatten(entry.requests, f"{conversation}/{index}", start + entry.t)
