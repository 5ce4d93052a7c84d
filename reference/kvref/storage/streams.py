"""The model's stream and a copy stream beside it, behind the few calls that order them."""

from collections.abc import Callable

import torch


class Streams:
    """On the CPU all work happens at once, so there is never anything to wait for."""

    def current(self) -> object:
        """The model's stream, as connectors are given it."""
        return None

    def copy(self, work: Callable[[], None]) -> None:
        """Queue work on the copy stream."""
        work()

    def copies_wait_for_model(self) -> None:
        """Later copies run after all that the model's stream has queued so far."""

    def model_waits_for_copies(self) -> None:
        """Later work of the model runs after all copies queued so far."""

    def host_waits_for_copies(self) -> None:
        """Block until all copies queued so far have run."""


class CudaStreams(Streams):
    """The model's stream is whichever is current when the manager is called."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def current(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device)

    def copy(self, work: Callable[[], None]) -> None:
        with torch.cuda.stream(self._copies):
            work()

    def copies_wait_for_model(self) -> None:
        self._copies.wait_event(self.current().record_event())

    def model_waits_for_copies(self) -> None:
        self.current().wait_event(self._copies.record_event())

    def host_waits_for_copies(self) -> None:
        self._copies.synchronize()


def streams_for(device: torch.device) -> Streams:
    return CudaStreams(device) if device.type == "cuda" else Streams()
