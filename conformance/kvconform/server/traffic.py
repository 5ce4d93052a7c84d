"""What stories are built from: single requests, and loads that overfill the server's pool."""

from collections.abc import Iterator
from typing import Any

from kvconform.server.prompts import QUESTION, opening, text
from kvconform.server.scenario import MOST_IN_FLIGHT, Prompt, Request
from kvconform.server.subject import Server

MOST_BESIDE = MOST_IN_FLIGHT - 1
"""The most requests that may be running when another one is sent."""


def ask(name: str, prompt: Prompt, **more: Any) -> Request:
    """A request that by default waits for all earlier ones to end, and is not streamed."""
    return Request(name=name, prompt=prompt, **more)


def stream(name: str, prompt: Prompt, beside: int = MOST_BESIDE, **more: Any) -> Request:
    """A streamed request that by default is sent while the earlier ones are still running."""
    return Request(name=name, prompt=prompt, stream=True, beside=beside, **more)


def fillers(server: Server) -> Iterator[Request]:
    """Requests with new prompts, which together have more tokens than the pool holds."""
    length = min(server.longest // 2, 4096)
    for n in range(server.pool * 5 // 4 // length + 1):
        yield ask(f"filler{n}", opening(f"filler{n}", length), max_tokens=1)


def crowd(server: Server) -> Iterator[Request]:
    """Concurrent requests whose prompts fit in the pool, and whose replies then outgrow it."""
    # The prompts take three quarters of the pool, and the replies then add three fifths of that.
    count = min(MOST_BESIDE, max(8, 2 * server.pool // server.longest))
    length = min(server.pool * 3 // 4 // count, server.longest // 2)
    for n in range(count):
        prompt = opening("shared", 17) + text(f"a{n}", max(1, length - 18)) + QUESTION
        yield stream(f"crowd{n}", prompt, max_tokens=length * 3 // 5 + n % 8)
