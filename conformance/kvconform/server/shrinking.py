"""Makes a failing list of requests short, and counts how often it fails again."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kvconform.server.checks import Violation
from kvconform.server.scenario import Request

Replay = Callable[[list[Request]], Violation | None]

_REPEATS = 5
_MOST_REPLAYS = 100
_OPTIONAL = ("beside", "abort_after", "after_tokens", "conversation", "max_tokens", "api")


@dataclass(frozen=True)
class Failure:
    requests: list[Request]
    violation: Violation


def shrink(failure: Failure, replay: Replay, seconds: float) -> Failure:
    """Return the simplest failure found in the time. No request needs another, so any can go."""
    deadline, replays = time.monotonic() + seconds, 0
    for simplify in (_without_later_requests, _without_runs, _with_plainer_requests):
        untried = list(simplify(failure))
        while untried and replays < _MOST_REPLAYS and time.monotonic() < deadline:
            replays += 1
            requests = untried.pop(0)
            if violation := replay(requests):
                failure = Failure(requests, violation)
                untried = list(simplify(failure))
    return failure


def recurrence(failure: Failure, replay: Replay, seconds: float) -> str:
    """Replay a failure a few times, and say in how many of them it came again."""
    deadline = time.monotonic() + seconds
    results = [replay(failure.requests)]
    while len(results) < _REPEATS and time.monotonic() < deadline:
        results.append(replay(failure.requests))
    count = len(failure.requests)
    scenario = "its one request" if count == 1 else f"its {count} requests"
    return f"in {sum(map(bool, results))} of {len(results)} replays of {scenario}"


def _without_later_requests(failure: Failure) -> Iterator[list[Request]]:
    for index, request in enumerate(failure.requests[:-1]):
        if request.name == failure.violation.request:
            yield failure.requests[: index + 1]


def _without_runs(failure: Failure) -> Iterator[list[Request]]:
    """Leave out each half, then each quarter and so on, but never the request that failed."""
    requests = failure.requests
    size = len(requests) // 2
    while size:
        for start in range(0, len(requests), size):
            if all(x.name != failure.violation.request for x in requests[start : start + size]):
                yield requests[:start] + requests[start + size :]
        size //= 2


def _with_plainer_requests(failure: Failure) -> Iterator[list[Request]]:
    for name in _OPTIONAL:
        default = {name: Request.model_fields[name].default}
        requests = [request.model_copy(update=default) for request in failure.requests]
        if requests != failure.requests:
            yield requests
