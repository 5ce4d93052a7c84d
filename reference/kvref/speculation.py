"""Speculative decoding: which of a request's draft tokens stay, and where their KV goes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvref.errors import InvalidRequestError
from kvref.group import Group
from kvref.keys import token_array
from kvref.layers import Compressed
from kvref.request import Request
from kvref.step import SlotCopy


class Move(NamedTuple):
    """The position at which an accepted draft was computed, and the earlier one that it gets."""

    source: int
    target: int


def moves_for(request: Request, path: list[int], groups: Sequence[Group]) -> list[Move]:
    """The moves that put the drafts with these indices next to each other.

    Raises if the indices are not those of the request's drafts, in order.
    """
    first = len(request.tokens) - request.drafts
    moves = [
        Move(first + draft, first + place) for place, draft in enumerate(path) if draft != place
    ]
    # If any draft moves, all accepted ones must have been computed.
    eligible = range(request.history - first if moves else request.drafts)
    if path != sorted(set(path).intersection(eligible)):
        raise InvalidRequestError(f"{path} are not computed drafts of {request.id!r}, in order")
    if moves and any(isinstance(group.kind, Compressed) for group in groups):
        raise InvalidRequestError("a compressed entry mixes its tokens, so it cannot be moved")
    return moves


def slot_copies(request: Request, moves: Sequence[Move], group: Group) -> list[SlotCopy]:
    """The copies that make these moves in one group."""
    if not moves or group.kind.is_recurrent:
        # A state is not copied: `keep` puts the page of the last accepted draft in the table.
        return []
    first = moves[0].target
    slots = request.table.slots(group, first, request.history)
    pairs = slots[np.array(moves) - first].tolist()
    return [SlotCopy(group.index, source, target) for source, target in pairs]


def keep(request: Request, path: Sequence[int], moves: Sequence[Move]) -> int:
    """Drop the drafts that are not in `path`, and return how many tokens then have their KV."""
    first = len(request.tokens) - request.drafts
    request.tokens[first:] = token_array(request.tokens[first + draft] for draft in path)
    request.drafts = 0
    length = min(request.history, len(request.tokens))
    last_computed_at = moves[-1].source if moves else length - 1
    request.table.keep_state(last_computed_at, length)
    return length
