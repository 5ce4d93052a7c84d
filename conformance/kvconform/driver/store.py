"""The backend's own store: its transfers, which take steps and time, and its entries."""

import time
from pathlib import Path

from kvconform.driver import events
from kvconform.driver.backend import Backend
from kvconform.driver.entries import Files
from kvconform.driver.errors import Violation
from kvconform.driver.state import State
from kvconform.protocol import Entries

MOST_WAITS = 100
"""How many steps in a row may wait for the store. With their pauses they take about 5 seconds."""
_LONGEST_PAUSE = 0.05


class Store:
    def __init__(self, state: State, backend: Backend, folder: Path | None) -> None:
        self._state, self._backend, self._folder = state, backend, folder
        self.waits = 0
        """How many steps in a row have granted nothing while a transfer was under way."""
        self.noted: list[set[object]] = []
        """The names of its entries, each time that they were noted."""
        self._failed_pages: list[int] | None = None

    def start_step(self) -> list[int]:
        """Have the connector make the loads of the oldest reserved step, unless it has already.

        Returns the pages whose load has failed. Call it before anything is written for that step.
        """
        if self._state.tests_connector and self._failed_pages is None:
            self._failed_pages = list(self._backend.call("start_step"))
        return self._failed_pages or []

    def follow(self) -> None:
        """Ask whether a call has begun a transfer. One counts as under way until a step has run."""
        if self._state.tests_connector and self._backend.call("is_transferring"):
            self._state.is_transferring = True
            self._state.emit(events.Transferring())

    def end_step(self, *, was_empty: bool) -> None:
        state, self._failed_pages = self._state, None
        self.waits = self.waits + 1 if was_empty and state.is_transferring else 0
        state.is_transferring = False
        self.follow()
        is_settled = not (state.is_transferring or state.has_threads)
        if self.waits > MOST_WAITS:
            what = (
                "transfers still end and begin anew" if is_settled else "a transfer has not ended"
            )
            message = f"{what} after {MOST_WAITS} steps that ran nothing"
            live = ", ".join(state.live) or "none"
            raise Violation("STORE-5", message, requests=live[:200])
        if is_settled:
            state.emit(events.Settled())
        elif self.waits > 2:
            time.sleep(min(_LONGEST_PAUSE, 0.0001 * 2**self.waits))

    def entries(self) -> Entries:
        asks = self._state.tests_connector
        place = self._backend.call("store_entries") if asks else self._folder
        return Files(place) if isinstance(place, Path) else place  # type: ignore[return-value]

    def settle(self) -> None:
        """A server may go on writing for a moment after it has acknowledged a save."""
        if self._state.has_threads:
            time.sleep(_LONGEST_PAUSE)
        self._state.emit(events.Settled())
