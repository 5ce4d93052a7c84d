"""Random choices that are the same in every version of Python and of every library."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from random import Random
from typing import TypeVar

T = TypeVar("T")


class StableRandom:
    """Of `Random`'s methods, only `random` is promised never to change its sequence."""

    def __init__(self, seed: int) -> None:
        self._next = Random(seed).random

    def chance(self, probability: float) -> bool:
        return self._next() < probability

    def below(self, count: int) -> int:
        return int(self._next() * count)

    def pick(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]

    def weighted(self, weights: Mapping[T, int]) -> T:
        ends = list(accumulate(weights.values()))
        drawn = self.below(ends[-1])
        return list(weights)[bisect_right(ends, drawn)]

    def some(self, options: Sequence[T]) -> list[T]:
        """One or more of the options, if there are any, in a random order."""
        return sorted(options, key=lambda _: self._next())[: 1 + self.below(len(options))]
