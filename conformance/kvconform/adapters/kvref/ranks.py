"""Tensor-parallel ranks. Each runs a copy of the manager, and keeps its share of every slot."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvconform.protocol import Setup


@dataclass(frozen=True)
class RankSetup(Setup):
    rank: int = 0


class Ranks:
    def __init__(self, make: Callable[[Setup], Any], setup: Setup) -> None:
        self._managers = [make(RankSetup(**vars(setup), rank=rank)) for rank in range(setup.ranks)]
        width = 64 // setup.ranks
        self._shares = [np.uint64((2**width - 1) << rank * width) for rank in range(setup.ranks)]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """All get each call, and the first answers."""
        methods = [getattr(manager, name) for manager in self._managers]
        return lambda *arguments: [method(*deepcopy(arguments)) for method in methods][0]  # noqa: RUF015

    def write(
        self, layer: int, plane: int, slots: NDArray[np.int64], bits: NDArray[np.uint64]
    ) -> None:
        for manager, share in zip(self._managers, self._shares, strict=True):
            manager.write(layer, plane, slots, bits & share)

    def read(self, layer: int, plane: int, slots: NDArray[np.int64]) -> NDArray[np.uint64]:
        shares = [manager.read(layer, plane, slots) for manager in self._managers]
        return np.asarray(np.bitwise_or.reduce(shares))


def create(make: Callable[[Setup], Any], setup: Setup) -> Any:
    """With the scripted connector there is one copy, as the suite has one script."""
    return Ranks(make, setup) if setup.ranks > 1 and not setup.connector else make(setup)
