"""Tensor-parallel ranks. Each has its own manager, and all must make the same decisions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar
from uuid import uuid4

from kvref.errors import InvalidSetupError

T = TypeVar("T")
Allgather = Callable[[Any], Sequence[Any]]
"""A collective: every rank calls it with a value, and gets the values of all, in rank order."""


class Ranks:
    """One manager's view of all ranks. Each method is a collective, which every rank must call."""

    def __init__(self, rank: tuple[int, int] | None, allgather: Allgather | None) -> None:
        """Find this manager's rank from its place in what `allgather` returns.

        If `rank` is given, as `(index, count)`, it must agree with that place. Without `allgather`,
        this manager is the only rank.
        """
        if allgather is not None and not callable(allgather):
            raise InvalidSetupError(f"allgather must be a function, not {allgather!r}")
        self._allgather: Allgather = allgather or (lambda value: [value])

        own_id = uuid4().hex
        ids = self.gather(own_id)
        self.engine_id = ids[0]
        """A random id that all ranks of this engine share, and that no other engine has."""

        # Each `(index, count)` at which this manager's id came back. A true collective gives one.
        places = [(index, len(ids)) for index, found in enumerate(ids) if found == own_id]
        if rank is None:
            if len(places) != 1:
                raise InvalidSetupError("allgather must return each rank's argument exactly once")
            rank = places[0]
        elif not isinstance(rank, tuple | list) or tuple(rank) not in places:
            raise InvalidSetupError(_wrong_rank(rank, places, allgather))
        self.rank = (int(rank[0]), int(rank[1]))
        """This rank's index, and the number of ranks."""

    def gather(self, value: T) -> list[T]:
        """Return the value that each rank has passed, in rank order."""
        values = self._allgather(value)
        if not isinstance(values, Sequence):
            raise InvalidSetupError(f"allgather must return a list, not {values!r}")
        return list(values)

    def require_same(self, settings: Mapping[str, object]) -> None:
        """Raise on every rank if two ranks differ in one of these settings."""
        first, *others = self.gather(settings)
        for index, other in enumerate(others, start=1):
            for name, value in first.items():
                if other[name] != value:
                    raise InvalidSetupError(
                        f"the ranks would disagree on hits: {name} is {value!r} on rank 0, "
                        f"and {other[name]!r} on rank {index}"
                    )

    def least(self, count: int) -> int:
        """Return the smallest count that any rank has passed."""
        return min(self.gather(count))


def _wrong_rank(rank: object, places: list[tuple[int, int]], allgather: Allgather | None) -> str:
    """Return the error message for a `rank` argument that `allgather` contradicts."""
    if allgather is None:
        return (
            f"rank is {rank!r}, but without allgather it can only be (0, 1). "
            "Several ranks need their collective, to agree on each hit and each transfer."
        )
    found = " or ".join(map(str, places)) or "none of the ranks"
    return f"rank is {rank!r}, but by what allgather returns, this manager is {found}"
