"""A folder of checksummed files that several processes can share. Every fault is a miss."""

import logging
import os
import time
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from tempfile import mkstemp

_DIGEST_BYTES = 32
_ABANDONED_AFTER_SECONDS = 3600


class FileStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._drafts = folder / "unfinished"
        self._drafts.mkdir(parents=True, exist_ok=True)
        self._has_warned = False
        for draft in self._drafts.iterdir():  # Left by writers that were killed.
            with suppress(OSError):
                if draft.stat().st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                    draft.unlink()

    def has(self, name: str, size: int) -> bool:
        try:
            return self._path(name).stat().st_size == _DIGEST_BYTES + size
        except OSError:
            return False

    def read(self, name: str, size: int) -> bytearray | None:
        """`None` if the file is missing or damaged. A damaged one is removed."""
        with suppress(OSError):
            data = self._path(name).read_bytes()
            content = bytearray(data[_DIGEST_BYTES:])
            if len(content) == size and data[:_DIGEST_BYTES] == _digest(name, content):
                return content
            self._path(name).unlink()
        return None

    def write(self, name: str, content: bytes) -> None:
        """The file appears whole or not at all. One that cannot be written is skipped."""
        draft = None
        try:
            descriptor, draft = mkstemp(dir=self._drafts)
            with os.fdopen(descriptor, "wb") as file:
                file.write(_digest(name, content) + content)
            self._path(name).parent.mkdir(exist_ok=True)
            Path(draft).replace(self._path(name))
        except OSError as error:
            if not self._has_warned:
                logging.getLogger("kvref").warning("cannot save KV in %s: %s", self._folder, error)
            self._has_warned = True
            with suppress(OSError):
                if draft:
                    Path(draft).unlink()

    def _path(self, name: str) -> Path:
        return self._folder / name[:2] / name


def _digest(name: str, content: bytes | bytearray) -> bytes:
    """With the name in it, a sound file under another's name is damaged too."""
    return sha256(name.encode() + content).digest()
