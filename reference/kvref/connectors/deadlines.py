"""How long each request has waited for its connector, by the clock that `set_time` sets."""

from collections.abc import Callable
from numbers import Real

from kvref.errors import InvalidSetupError
from kvref.request import Request


class Deadlines:
    def __init__(self, timeout: float | None) -> None:
        """Without a timeout, nothing is ever overdue."""
        if timeout is not None and not (isinstance(timeout, Real) and timeout > 0):
            raise InvalidSetupError(f"transfer_timeout must be a positive number, not {timeout!r}")
        self._timeout = timeout
        self._now: float = 0
        self._ends: dict[Request, float] = {}

    def start(self, request: Request) -> None:
        """Give the request the whole timeout from now on, in place of what it had left."""
        if self._timeout is not None:
            self._ends[request] = self._now + self._timeout

    def advance(self, now: float, is_waiting: Callable[[Request], bool]) -> list[Request]:
        """Return the requests whose time has run out by now, and that are still waiting."""
        self._now = now
        ends = {request: end for request, end in self._ends.items() if is_waiting(request)}
        self._ends = {request: end for request, end in ends.items() if now <= end}
        return [request for request in ends if request not in self._ends]
