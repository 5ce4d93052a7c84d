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
    """Each request stands by itself, so any of them can be left out."""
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
    requests = failure.requests
    size = len(requests)
    while size := size // 2:
        for start in range(0, len(requests), size):
            rest = requests[:start] + requests[start + size :]
            if all(x.name != failure.violation.request for x in requests[start : start + size]):
                yield rest


def _with_plainer_requests(failure: Failure) -> Iterator[list[Request]]:
    for name in _OPTIONAL:
        default = {name: Request.model_fields[name].default}
        requests = [request.model_copy(update=default) for request in failure.requests]
        if requests != failure.requests:
            yield requests
