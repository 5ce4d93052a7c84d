"""JSON Lines, gzipped or not, a row at a time."""

import gzip
import io
import json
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


class Row(NamedTuple):
    path: Path
    line: int
    fields: dict[str, Any]

    def error(self, problem: str) -> NoVerdict:
        return NoVerdict(f"{self.path}, line {self.line}: {problem}")

    def read_as(self, model: type[Model]) -> Model:
        try:
            return model.model_validate(self.fields)
        except ValidationError as error:
            first = error.errors()[0]
            raise self.error(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def read_rows(path: Path) -> Iterator[Row]:
    """Blank lines are skipped. Raises `NoVerdict`, with the line, for all that cannot be read."""
    place = Row(path, 1, {})
    try:
        with ExitStack() as files:
            text = _open_text(path, files)
            while line := text.readline(LONGEST_LINE + 1):
                if len(line) > LONGEST_LINE:
                    raise place.error(f"it has more than {LONGEST_LINE:,} characters")
                # Files that were joined have a byte-order mark where each of them began.
                if line := line.lstrip("\ufeff").strip():
                    yield place._replace(fields=_parse(place, line))
                place = place._replace(line=place.line + 1)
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


def _parse(place: Row, line: str) -> dict[str, Any]:
    hint = "A trace has one JSON object on each line."
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        raise place.error(f"not JSON at column {error.colno}: {error.msg}. {hint}") from None
    except (ValueError, RecursionError):
        raise place.error("it is nested too deeply, or a number in it is too long") from None
    if not isinstance(fields, dict):
        raise place.error(f"not an object. {hint}")
    return fields
