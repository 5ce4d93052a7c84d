"""An optional, direct way for `kvconform bench` to reach a backend."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from kvconform.protocol.manager import Setup


class Timed(Protocol):
    """A full-attention cache, driven with the backend's own calls and no others.

    It may have two attributes. `device_bytes_per_token` is the memory that it keeps on the host
    here, but on a GPU in a server. `stand_in_nanoseconds` is a running total of the time spent in
    CPU code that stands in for a GPU kernel.
    """

    def prefill(self, request: str, tokens: list[int]) -> int:
        """Look the prompt up, allocate and publish the rest in one chunk, and give the hit."""

    def decode(self, sampled: Mapping[str, int]) -> None:
        """One step of every live request: append its token, and allocate what it needs."""

    def release(self, request: str) -> object:
        """The request has finished. What is returned is destroyed after the clock has stopped:
        return the engine's own record of the request, which is not the cache's to free."""

    def probe(self, tokens: list[int]) -> int | None:
        """How many of these tokens are cached. `None` if the backend cannot be asked."""


@runtime_checkable
class TimedWithSlots(Protocol):
    """Further methods of a `Timed`, which give further rows in the benchmark.

    Each returns only when a kernel could start: the step's slots and block tables are ready, and
    its copies are issued. A request is driven with these methods or with the plain ones, not both.
    """

    def prefill_with_slots(self, request: str, tokens: list[int]) -> int: ...

    def decode_with_slots(self, sampled: Mapping[str, int]) -> None: ...


@runtime_checkable
class Timing(Protocol):
    """An `Implementation` that has this method is timed through it, and not through `create`."""

    def create_timed(self, setup: Setup) -> Timed:
        """A new, empty cache at the backend's fastest settings."""
