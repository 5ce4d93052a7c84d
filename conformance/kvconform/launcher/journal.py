"""The events that pytest and its workers append to one file, and the launcher follows."""

import pickle
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvconform.results import CaseResult

LENGTH = struct.Struct("<I")


@dataclass(frozen=True)
class Loading:
    worker: str


@dataclass(frozen=True)
class Loaded:
    worker: str
    name: str
    version: str
    capabilities: list[str]
    block_sizes: list[int] | None
    warnings: Sequence[str] = ()
    device: str | None = None
    connector: str | None = None


@dataclass(frozen=True)
class LoadFailed:
    message: str


@dataclass(frozen=True)
class Started:
    worker: str
    case: str


@dataclass(frozen=True)
class Finished:
    worker: str
    result: CaseResult
    output: str
    """The end of what was printed, if the case went wrong."""


@dataclass(frozen=True)
class Died:
    worker: str
    status: int | None
    """The exit status, negative for a signal, if it is known."""
    stacks: str
    """What faulthandler wrote."""
    output: str


Event = Loading | Loaded | LoadFailed | Started | Finished | Died


class Journal:
    """Each event is one unbuffered append, so it is whole and outlives its writer."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def append(self, event: Event) -> None:
        record = pickle.dumps(event)
        with self._path.open("ab", buffering=0) as file:
            file.write(LENGTH.pack(len(record)) + record)

    def news(self) -> Iterator[Event]:
        """The events that this object has not given yet."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            while len(header := file.read(LENGTH.size)) == LENGTH.size:
                (length,) = LENGTH.unpack(header)
                if len(record := file.read(length)) < length:
                    return
                self._offset = file.tell()
                yield pickle.loads(record)
