"""A folder of checksummed files that several processes can share."""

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
    """Keeps each entry in a file: a SHA-256 digest, followed by the content.

    Once the store is open, no I/O error is raised. It is logged, and costs only a miss.
    """

    def __init__(self, folder: Path, quota: Quota | None = None) -> None:
        self._folder = folder
        self._quota = quota
        self._drafts = folder / "unfinished"
        """The directory in which a file is written, before it is renamed into place."""
        self._drafts.mkdir(parents=True, exist_ok=True)
        self._warned_of: set[str] = set()
        # An old unfinished file was left by a writer that was killed. A recent one may be in use.
        for draft in self._drafts.glob("*"):
            with suppress(OSError):
                if draft.stat().st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                    draft.unlink()

    def has(self, name: str, size: int) -> bool:
        """Return whether the entry exists, with `size` bytes of content.

        The file is opened, because an unreadable one would be offered as a hit and fail every load.
        """
        try:
            with self._path(name).open("rb", buffering=0) as file:
                return os.fstat(file.fileno()).st_size == DIGEST_BYTES + size
        except OSError as error:
            self._warn("read", error)
            return False

    def read(self, name: str, size: int) -> bytearray | None:
        """Return the entry's content, or `None` if it is missing or damaged. Delete it if damaged.

        `size` is the number of bytes that the content must have.
        """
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
        """Store an entry, or skip it if that fails. Readers see the whole file or none."""
        draft = self._drafts / uuid4().hex
        size = DIGEST_BYTES + len(content)
        if self._quota and size > self._quota.max_bytes:
            self._warn("save", f"one entry of {size} bytes is more than max_bytes")
            return
        try:
            # Another process may have removed these directories since the store was opened.
            self._drafts.mkdir(parents=True, exist_ok=True)
            self._path(name).parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT, 0o666)
            with os.fdopen(descriptor, "wb") as file:
                file.write(_digest(name, content) + content)
            within_quota = self._quota.room_for(size) if self._quota else nullcontext()
            with within_quota:
                draft.replace(self._path(name))
        except OSError as error:
            self._warn("save", error)
            with suppress(OSError):
                draft.unlink()

    def renew(self, names: Iterable[str]) -> None:
        """Mark these entries as just used, so that a quota evicts others before them.

        Each is dated a microsecond before the previous one, so a prefix loses its end first.
        """
        if not self._quota:
            return
        now = time.time_ns()
        for index, name in enumerate(names):
            used_at = now - 1000 * index
            with suppress(OSError):
                os.utime(self._path(name), ns=(used_at, used_at))

    def _path(self, name: str) -> Path:
        return self._folder / name[:2] / name

    def _warn(self, action: str, cause: object) -> None:
        """Log the first failure of each action. A missing file is a plain miss, and no failure."""
        if action not in self._warned_of and not isinstance(cause, FileNotFoundError):
            self._warned_of.add(action)
            logging.getLogger("kvref").warning(
                "cannot %s KV in %s: %s", action, self._folder, cause
            )


def _digest(name: str, content: bytes | bytearray) -> bytes:
    """Return an entry's checksum. It covers the name, so a file under a wrong name fails it."""
    return sha256(name.encode() + content).digest()
