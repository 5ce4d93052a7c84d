"""The model's CUDA stream and two more for copies, with the calls that make one wait for another.

The *copy stream* does what the model's next step depends on: it gathers pages that leave the
device, and brings pages in. The *offload stream* carries gathered pages down while the model runs.
"""

from collections.abc import Callable
from typing import Any

import torch

Event = Any
"""Marks the end of an offload. `None` means that there is nothing to wait for."""


class Streams:
    """The interface, and its CPU implementation: all work runs at once, so nothing has to wait."""

    def current(self) -> object:
        """Return the model's stream, as connectors are given it."""
        return None

    def copy(self, work: Callable[[], None]) -> None:
        """Queue work on the copy stream."""
        work()

    def offload(self, work: Callable[[], None]) -> Event:
        """Queue work on the offload stream, and return the event that marks its end."""
        self.copy(work)

    def copies_wait_for_model(self) -> None:
        """Later copies run after all that the model's stream has queued so far."""

    def copies_wait_for_offload(self, event: Event) -> None:
        """Later copies run after this offload."""

    def offloads_wait_for_copies(self) -> None:
        """Later offloads run after all copies queued so far."""

    def model_waits_for_copies(self) -> None:
        """Later work of the model runs after all copies queued so far. Offloads may go on."""

    def host_waits_for_copies(self) -> None:
        """Block until all copies and offloads queued so far have run."""


class CudaStreams(Streams):
    """The streams on a GPU. The model's is whichever is current when the manager is called."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._offloads = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def current(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device)

    def copy(self, work: Callable[[], None]) -> None:
        with torch.cuda.stream(self._copies):
            work()

    def offload(self, work: Callable[[], None]) -> Event:
        with torch.cuda.stream(self._offloads):
            work()
        return self._offloads.record_event()

    def copies_wait_for_model(self) -> None:
        self._copies.wait_stream(self.current())

    def copies_wait_for_offload(self, event: Event) -> None:
        if event:
            self._copies.wait_event(event)

    def offloads_wait_for_copies(self) -> None:
        self._offloads.wait_stream(self._copies)

    def model_waits_for_copies(self) -> None:
        self.current().wait_stream(self._copies)

    def host_waits_for_copies(self) -> None:
        self._copies.synchronize()
        self._offloads.synchronize()


def streams_for(device: torch.device) -> Streams:
    return CudaStreams(device) if device.type == "cuda" else Streams()
