"""RAGPulse's rows. Files beside the trace give the length of each piece."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import Field, create_model

from kvconform.driver.errors import NoVerdict
from kvconform.perf.workloads.formats.reader import Id, Length, Options
from kvconform.perf.workloads.formats.requests import RequestFields, RequestReader
from kvconform.perf.workloads.prompts import pieces_of
from kvconform.perf.workloads.rows import Row, read_rows
from kvconform.perf.workloads.schedule import Turn

_PARTS = (  # In the order of a prompt: the key in a row, its file, and the id's field there.
    ("sys_prompt", "1_sys_prompt", "sys_prompt_id"),
    ("passages_ids", "2_passages", "passage_id"),
    ("history", "3_history", "history_id"),
    ("web_search", "5_web_search", "web_search_id"),
    ("user_input", "4_user_input", "user_input_id"),
)
LENGTH_FILES = tuple(f"{stem}.jsonl" for _, stem, _ in _PARTS)


class _Request(RequestFields):
    session_id: Id | None = None
    hash_ids: dict[str, list[Id]]


class RagPulse(RequestReader):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._parts_in = cache(_read_parts)

    def read(self, row: Row) -> None:
        request, parts = self.fields(row, _Request), self._parts_in(row.path.parent)
        if unknown := request.hash_ids.keys() - parts.keys():
            raise row.error(f"hash_ids has the unknown part {min(unknown)!r}")
        tokens, lengths = [], []
        for part, length_of in parts.items():
            for name in request.hash_ids.get(part, ()):
                if name not in length_of:
                    raise row.error(f"hash_ids.{part}: no file gives the length of {name!r}")
                tokens.append(self.vocabulary[part, name])
                lengths.append(length_of[name])
        length, named = request.input_length, sum(lengths)
        if named > length:
            raise row.error(f"its pieces have {named} tokens, and input_length is {length}")
        tokens.append(self.vocabulary["template"])
        lengths.append(length - named)
        prompt = self.empty_prompt.followed_by(pieces_of(tokens, lengths))
        time = self.arrival(row, self.timestamp(row, request))
        session = None if request.session_id in (None, "") else f"session {request.session_id}"
        self.turns.append(Turn(prompt, request.output_length or 0, time, conversation=session))


def _read_parts(folder: Path) -> dict[str, dict[Id, int]]:
    return {part: _read_lengths(folder, stem, key) for part, stem, key in _PARTS}


def _read_lengths(folder: Path, stem: str, key: str) -> dict[Id, int]:
    paths = (folder / f"{stem}.jsonl", folder / f"{stem}.jsonl.gz")
    if (path := next(filter(Path.exists, paths), None)) is None:
        raise NoVerdict(f"a RAGPulse trace needs {paths[0]}, gzipped or not, beside it")
    model = create_model("Piece", id=(Id, Field(alias=key)), token_length=(Length, ...))
    pieces: Iterator[Any] = (row.read_as(model) for row in read_rows(path))
    return {piece.id: piece.token_length for piece in pieces}
