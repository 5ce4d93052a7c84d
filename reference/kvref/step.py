"""One step of the model, as a manager has reserved it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kvref.pages import Copy
from kvref.request import Request


class Step(NamedTuple):
    granted: Mapping[Any, range]
    """The positions that each request computes. A request that got nothing is left out."""
    copies: Sequence[Copy] = ()
    """The page copies that come before the step. A manager with tensors has made them."""


class Grant(NamedTuple):
    """One request's part of a step: it computes the positions from `start` up to `stop`."""

    request: Request
    start: int
    stop: int


class SlotCopy(NamedTuple):
    """The move of one accepted draft's KV from its slot to another."""

    group: int
    source: int
    target: int
