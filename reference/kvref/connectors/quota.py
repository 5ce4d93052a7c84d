"""Keeps the entries of a store within a size, beside other processes that do the same."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_ENTRY = re.compile(r"[0-9a-f]{64}\.\d+")
_TOTAL_FILE = ".kvref-size"
_KEPT_SHARE = 0.9
"""The share of `max_bytes` that an eviction leaves. Each scans the folder, so few are wanted."""


class Quota:
    """Limits the total size of the entries under `root`, by evicting the least recently used.

    The processes keep a running total in a file, and hold that file's lock to add an entry. The
    total may be too high, as when somebody has deleted entries, so an eviction counts afresh.
    """

    def __init__(self, root: Path, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._root = root
        self._has_counted = False
        """Whether this object has scanned the folder. Until then it distrusts the running total."""

    @contextmanager
    def room_for(self, size: int) -> Iterator[None]:
        """Make room for an entry of `size` bytes, and hold the lock while the caller adds it."""
        descriptor = os.open(self._root / _TOTAL_FILE, os.O_RDWR | os.O_CREAT, 0o666)
        with os.fdopen(descriptor, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            noted = file.read(20).strip()
            is_trusted = self._has_counted and noted.isdigit()
            # Without a total to trust, the store is taken to be full, which forces a count.
            total = int(noted) if is_trusted else self.max_bytes
            if total + size > self.max_bytes:
                total = self._evict_for(size)
                self._has_counted = True
            os.pwrite(file.fileno(), b"%20d" % (total + size), 0)
            yield

    def _evict_for(self, size: int) -> int:
        """Count the entries of all models, and evict the oldest if `size` more bytes do not fit.

        Returns the total size of the entries that remain.
        """
        entries = []
        for path in self._root.glob("v*-*/??/*"):
            with suppress(FileNotFoundError):
                if _ENTRY.fullmatch(path.name):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        total = sum(length for _, length, _ in entries)
        if total + size <= self.max_bytes:
            return total

        goal = min(self.max_bytes * _KEPT_SHARE, self.max_bytes - size)
        for _, length, path in sorted(entries):
            if total <= goal:
                break
            path.unlink(missing_ok=True)
            total -= length
        return total
