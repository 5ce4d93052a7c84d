"""A folder of checksummed files that several processes can share. Every fault is a miss."""

import logging
import os
import time
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from hashlib import sha256
from pathlib import Path
from uuid import uuid4

from kvref.connectors.quota import Quota

DIGEST_BYTES = 32
_ABANDONED_AFTER_SECONDS = 3600


class FileStore:
    def __init__(self, folder: Path, quota: Quota | None = None) -> None:
        self._folder, self._quota = folder, quota
        self._drafts = folder / "unfinished"
        self._drafts.mkdir(parents=True, exist_ok=True)
        self._warned_of: set[str] = set()
        for draft in self._drafts.glob("*"):  # Left by writers that were killed.
            with suppress(OSError):
                if draft.stat().st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                    draft.unlink()

    def has(self, name: str, size: int) -> bool:
        """One that cannot be opened would be promised as a hit, and fail every load."""
        try:
            with self._path(name).open("rb", buffering=0) as file:
                return os.fstat(file.fileno()).st_size == DIGEST_BYTES + size
        except OSError as error:
            self._warn("read", error)
            return False

    def read(self, name: str, size: int) -> bytearray | None:
        """`None` if the file is missing or damaged. A damaged one is removed."""
        try:
            data = self._path(name).read_bytes()
            content = bytearray(data[DIGEST_BYTES:])
            if len(content) == size and data[:DIGEST_BYTES] == _digest(name, content):
                return content
            self._warn("read", f"{name} is damaged")
            self._path(name).unlink()
        except OSError as error:
            self._warn("read", error)
        return None

    def write(self, name: str, content: bytes) -> None:
        """The file appears whole or not at all. One that cannot be written is skipped."""
        draft, size = self._drafts / uuid4().hex, DIGEST_BYTES + len(content)
        if self._quota and size > self._quota.max_bytes:
            self._warn("save", f"one entry of {size} bytes is more than max_bytes")
            return
        try:
            for folder in self._drafts, self._path(name).parent:  # Anyone may have removed them.
                folder.mkdir(parents=True, exist_ok=True)
            with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.write(_digest(name, content) + content)
            with self._quota.room_for(size) if self._quota else nullcontext():
                draft.replace(self._path(name))
        except OSError as error:
            self._warn("save", error)
            with suppress(OSError):
                draft.unlink()

    def renew(self, names: Iterable[str]) -> None:
        """They have been used just now. Under a quota, the last of them is evicted first."""
        now = time.time_ns()
        for index, name in enumerate(names if self._quota else ()):
            with suppress(OSError):
                os.utime(self._path(name), ns=(now - 1000 * index,) * 2)

    def _path(self, name: str) -> Path:
        return self._folder / name[:2] / name

    def _warn(self, action: str, cause: object) -> None:
        """Once for each action. What is not there is only a miss."""
        if action not in self._warned_of and not isinstance(cause, FileNotFoundError):
            self._warned_of.add(action)
            logging.getLogger("kvref").warning(
                "cannot %s KV in %s: %s", action, self._folder, cause
            )


def _digest(name: str, content: bytes | bytearray) -> bytes:
    """With the name in it, a sound file under another's name is damaged too."""
    return sha256(name.encode() + content).digest()
