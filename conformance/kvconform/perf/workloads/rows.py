"""A file of JSON objects, gzipped or not, a row at a time."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeVar

from pydantic import BaseModel, ValidationError

from kvconform.driver.errors import NoVerdict
from kvconform.jsonfiles import lines_before, why_undecodable

Model = TypeVar("Model", bound=BaseModel)

LONGEST_LINE = 2**26

# Files that were joined have a byte-order mark where each of them began.
_CONTENT = re.compile(r"[^\s\ufeff]")
_DECODER = json.JSONDecoder()


class Row(NamedTuple):
    path: Path
    line: int
    fields: dict[str, Any]

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"

    def error(self, problem: str) -> NoVerdict:
        return NoVerdict(f"{self.place}: {problem}")

    def read_as(self, model: type[Model]) -> Model:
        try:
            return model.model_validate(self.fields)
        except ValidationError as error:
            first = error.errors()[0]
            raise self.error(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def read_rows(path: Path) -> Iterator[Row]:
    """Raises `NoVerdict`, with the line, for all that cannot be read."""
    lines = _lines(path)
    for start, line in lines:
        if line.lstrip("\ufeff").strip() == "{":  # Indented JSON: a line no longer ends a row.
            yield from _parse(start, _with_rest(start, line, lines))
        else:
            yield from _parse(start, line.rstrip())


def _with_rest(start: Row, first: str, lines: Iterator[tuple[Row, str]]) -> str:
    text = io.StringIO()
    text.write(first)
    for _, line in lines:
        text.write(line)
        if text.tell() > LONGEST_LINE:
            raise start.error(f"indented JSON may have at most {LONGEST_LINE:,} characters")
    return text.getvalue()


def _lines(path: Path) -> Iterator[tuple[Row, str]]:
    place = Row(path, 1, {})
    try:
        with ExitStack() as files:
            text = _open_text(path, files)
            while line := text.readline(LONGEST_LINE + 1):
                if len(line) > LONGEST_LINE:
                    raise place.error(f"it has more than {LONGEST_LINE:,} characters")
                yield place, line
                place = Row(path, place.line + 1, {})
    except UnicodeDecodeError as error:
        place = place._replace(line=place.line + lines_before(error))
        raise place.error(why_undecodable(error)) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise place.error(f"the gzip file is cut short or damaged ({error})") from None
    except OSError as error:
        raise NoVerdict(f"cannot read {path}: {error.strerror}") from None


def _open_text(path: Path, files: ExitStack) -> TextIO:
    """The content decides how a file is read, not its name."""
    binary: io.BufferedReader | gzip.GzipFile = files.enter_context(path.open("rb"))
    if binary.peek(2).startswith(b"\x1f\x8b"):
        binary = files.enter_context(gzip.GzipFile(fileobj=binary))
    return io.TextIOWrapper(binary, json.detect_encoding(binary.peek(4)))


def _parse(row: Row, text: str) -> Iterator[Row]:
    """There may be several objects, as `cat` leaves those of files without a final newline."""
    hint = "A trace has one JSON object on each line."
    first_line, start, end = row.line, 0, 0
    while content := _CONTENT.search(text, end):
        row = row._replace(line=row.line + text.count("\n", start, content.start()))
        start = content.start()
        try:
            fields, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            row = row._replace(line=first_line + error.lineno - 1)
            raise row.error(f"not JSON at column {error.colno}: {error.msg}. {hint}") from None
        except (ValueError, RecursionError):
            raise row.error("it is nested too deeply, or a number in it is too long") from None
        if not isinstance(fields, dict):
            raise row.error(f"not an object. {hint}")
        yield row._replace(fields=fields)
