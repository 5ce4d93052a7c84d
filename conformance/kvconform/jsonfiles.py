"""What the JSON formats share: how a file that people edit is read, and the schemas' dialect."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
_PROBLEMS_SHOWN = 5


class UnreadableError(Exception):
    """A file cannot be read as JSON. The message says why, and the caller adds the file's name."""


class ScenarioError(Exception):
    """The file is not a scenario. The message says why."""


def read_json(path: Path, max_bytes: int) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise UnreadableError(f"it is larger than the limit of {max_bytes // 2**20} MiB")
        # Given bytes, json finds the encoding: UTF-8, 16 or 32, with or without a byte order mark.
        return json.loads(data, object_pairs_hook=_without_duplicates)
    except OSError as error:
        raise UnreadableError(error.strerror or str(error)) from None
    except UnicodeDecodeError as error:
        raise UnreadableError(f"byte {error.start} is not Unicode text. Save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"not valid JSON: {error}") from None


def explain(error: ValidationError, document: Any) -> str:
    """Describe the first problem at each place of the document.

    The places leave out the names that pydantic gives to the members of a union.
    """
    problems: dict[str, str] = {}
    for problem in error.errors():
        place, value = "", document
        for key in problem["loc"]:
            if isinstance(value, list) and isinstance(key, int) and key < len(value):
                place, value = f"{place}[{key}]", value[key]
            elif isinstance(value, dict) and key in value:
                place, value = f"{place}.{key}", value[key]
        if problem["type"] == "missing":
            place += f".{problem['loc'][-1]}"
        problems.setdefault(place.lstrip(".") or "the document", problem["msg"])
    return "; ".join(f"{place}: {text}" for place, text in list(problems.items())[:_PROBLEMS_SHOWN])


def why_undecodable(error: UnicodeDecodeError) -> str:
    byte = error.object[error.start]
    return f"Byte 0x{byte:02X} is not valid {error.encoding.upper()}. Save the file as UTF-8."


def lines_before(error: UnicodeDecodeError) -> int:
    return error.object[: error.start].decode(error.encoding, "replace").count("\n")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise UnreadableError(f"the key {key!r} appears twice in one object")
        found[key] = value
    return found
