"""Sends a list of calls to a server, each at its turn, and records what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, cycle

import anyio

from kvconform.server.client import Answer, Call, Client, Endpoint, connect

_SECONDS_BEFORE_AN_EARLY_ABORT = (0.016, 0.004, 0.032, 0.008)
"""The delays for `abort_after=0`, used in turn.

Which delay finds a request queued, and which finds it in prefill, depends on the server.
"""
SECONDS_TO_COMMIT = 0.3
"""A server may make a request's KV reusable in the background, this long after its reply."""

_BUSY = (429, 503)
"""A call that gets one of these statuses is sent again. A retry does not count as progress."""
_SECONDS_BEFORE_A_RETRY = 0.2
_NEVER = 2**63


@dataclass
class Exchange:
    """A call, when to send and abort it, and its answer.

    `scenario.Request` describes `beside`, `after_tokens` and `abort_after`.
    """

    call: Call
    beside: int = 0
    after_tokens: int = 0
    abort_after: int | None = None
    pause: float = 0
    """How many seconds the call waits once its turn has come."""

    answer: Answer = field(default_factory=Answer)
    sent: int = _NEVER
    ended: int = _NEVER
    """`sent` and `ended` are not times, but places in the order of the load's events."""

    def overlaps(self, other: "Exchange") -> bool:
        return self is not other and self.sent < other.ended and other.sent < self.ended


def send_all(endpoint: Endpoint, exchanges: Sequence[Exchange], patience: float) -> None:
    """Send the calls. Give up if no token comes and no call ends for `patience` seconds."""

    async def run() -> None:
        async with connect(endpoint) as client:
            await _Load(client, patience).run(exchanges)

    anyio.run(run)


def send_alone(endpoint: Endpoint, call: Call, patience: float, pause: float = 0) -> Answer:
    exchange = Exchange(call, pause=pause)
    send_all(endpoint, [exchange], patience)
    return exchange.answer


class _Load:
    def __init__(self, client: Client, patience: float) -> None:
        self._client, self._patience = client, patience
        self._clock = count()
        self._early_aborts = cycle(_SECONDS_BEFORE_AN_EARLY_ABORT)
        self._running = 0
        self._progress = anyio.Event()
        self._limit = anyio.CancelScope(deadline=anyio.current_time() + patience)

    async def run(self, exchanges: Sequence[Exchange]) -> None:
        with self._limit:
            async with anyio.create_task_group() as tasks:
                for previous, exchange in zip([None, *exchanges], exchanges, strict=False):
                    while not self._is_due(exchange, previous):
                        await self._progress.wait()
                    self._limit.deadline += exchange.pause
                    await anyio.sleep(exchange.pause)
                    self._running += 1
                    exchange.sent = next(self._clock)
                    tasks.start_soon(self._send, exchange)

    def _is_due(self, exchange: Exchange, previous: Exchange | None) -> bool:
        if self._running > exchange.beside:
            return False
        if previous is None or previous.ended != _NEVER:
            return True
        return previous.answer.length >= exchange.after_tokens

    async def _send(self, exchange: Exchange) -> None:
        abort = anyio.CancelScope()
        if exchange.abort_after == 0:
            abort.deadline = anyio.current_time() + next(self._early_aborts)

        def on_tokens() -> None:
            self._note_progress()
            if exchange.abort_after is not None and exchange.answer.length >= exchange.abort_after:
                abort.cancel()

        with abort:
            await self._client.complete(exchange.call, exchange.answer, on_tokens)
            while exchange.answer.status in _BUSY:
                exchange.answer.ending = "stalled"
                await anyio.sleep(_SECONDS_BEFORE_A_RETRY)
                await self._client.complete(exchange.call, exchange.answer, on_tokens)
        if abort.cancelled_caught:
            exchange.answer.ending = "aborted"
        exchange.ended = next(self._clock)
        self._running -= 1
        self._note_progress()

    def _note_progress(self) -> None:
        self._limit.deadline = anyio.current_time() + self._patience
        self._progress.set()
        self._progress = anyio.Event()
