"""The further calls on a manager whose own connector is under test (`Declaration.connector`)."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, Protocol

from kvconform.protocol.bounds import Truthy


class Entries(Protocol):
    """A store's entries, as a mapping from any names to bytes. A Redis client fits this type."""

    def keys(self) -> Iterable[Any]: ...

    def __getitem__(self, name: Any, /) -> bytes: ...

    def __setitem__(self, name: Any, content: bytes, /) -> None: ...

    def __delitem__(self, name: Any, /) -> None: ...


class Transferring(Protocol):
    """The methods that a manager adds when the run tests its own connector."""

    def start_step(self) -> Collection[int]:
        """Let the connector make its loads, as the oldest reserved step is about to run.

        Return the pages of the first group that this step uses and whose load has failed.
        """

    def is_transferring(self) -> Truthy:
        """Return whether a lookup, load or save is under way that further steps will complete."""

    def store_entries(self) -> Path | Entries:
        """Return where the suite can damage entries: `Setup.store`, another folder, or a server."""
