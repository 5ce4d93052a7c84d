"""One step of the model, as a manager has reserved it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from kvref.pages import Copy
from kvref.request import LiveRequests, Request, RequestId

Grant = tuple[Request, int, int]
"""A request, and the start and stop of the positions that it computes."""


class Step(NamedTuple):
    granted: Mapping[Any, range]
    """The positions that each request computes. A request that got nothing is left out."""
    copies: Sequence[Copy] = ()
    """The page copies that come before the step. A manager with tensors has made them."""


class Granted(Mapping[Any, range]):
    """Makes its ranges when they are asked for. They would be a fifth of a decode step's work."""

    def __init__(self, grants: list[Grant], live: LiveRequests) -> None:
        self.grants, self.live = grants, live

    @cached_property
    def _spans(self) -> dict[RequestId, range]:
        return {request.id: range(start, stop) for request, start, stop in self.grants}

    def __getitem__(self, name: RequestId) -> range:
        return self._spans[name]

    def __iter__(self) -> Iterator[RequestId]:
        return iter(self._spans)

    def __len__(self) -> int:
        return len(self.grants)

    def __repr__(self) -> str:
        return repr(self._spans)


def grants_of(step: Step, live: LiveRequests) -> list[Grant]:
    if isinstance(step.granted, Granted) and step.granted.live is live:
        return step.granted.grants
    return [(live[name], span.start, span.stop) for name, span in step.granted.items()]
