"""The further calls on a manager whose connector is the subject: see `Declaration.connector`."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, Protocol

from kvconform.protocol.bounds import Truthy


class Entries(Protocol):
    """A store's entries, under names that mean nothing to the suite. A Redis client is one."""

    def keys(self) -> Iterable[Any]: ...

    def __getitem__(self, name: Any, /) -> bytes: ...

    def __setitem__(self, name: Any, content: bytes, /) -> None: ...

    def __delitem__(self, name: Any, /) -> None: ...


class Transferring(Protocol):
    def start_step(self) -> Collection[int]:
        """The oldest reserved step is about to run, so the connector makes its loads.

        Returns the pages of the first group that a failed load has left to this step.
        """

    def is_transferring(self) -> Truthy:
        """Whether a lookup, load or save is under way, which further steps will bring to an end."""

    def store_entries(self) -> Path | Entries:
        """Where the suite can damage entries: `Setup.store`, another folder, or a server."""
