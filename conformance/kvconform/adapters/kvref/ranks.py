"""Tensor-parallel ranks. Each runs a copy of the manager, and keeps its share of every slot."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvconform.adapters.kvref.batching import made_for_device
from kvconform.protocol import Setup
from kvref.ranks import Allgather

_RETURNED = object()


@dataclass(frozen=True)
class RankSetup(Setup):
    rank: int = 0
    allgather: Allgather | None = None


class OutOfStepError(RuntimeError):
    """A rank gathers from one that has already returned. On a server it would wait for ever."""


class Collective:
    """Makes one call on every rank, each in a thread, and lets them exchange values meanwhile."""

    def __init__(self, count: int) -> None:
        self._ranks = range(count)
        self._threads = ThreadPoolExecutor(count)
        self._queues: dict[tuple[int, int], SimpleQueue[object]] = {}
        """One queue for each pair of sending and receiving rank."""

    def run(self, call: Callable[[int], Any]) -> list[Any]:
        self._queues = {(a, b): SimpleQueue() for a in self._ranks for b in self._ranks}
        futures = [self._threads.submit(self._run_on, rank, call) for rank in self._ranks]
        # A rank that raises leaves the others out of step, so its error comes before theirs.
        errors = [error for future in futures if (error := future.exception())]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, OutOfStepError))
        return [future.result() for future in futures]

    def allgather(self, rank: int, value: object) -> list[object]:
        self._send(rank, value)
        values = [self._queues[sender, rank].get() for sender in self._ranks]
        if any(found is _RETURNED for found in values):
            raise OutOfStepError(f"rank {rank} gathers from a rank that has left the call")
        return values

    def close(self) -> None:
        self._threads.shutdown()

    def _run_on(self, rank: int, call: Callable[[int], Any]) -> Any:
        try:
            return call(rank)
        finally:
            self._send(rank, _RETURNED)

    def _send(self, sender: int, value: object) -> None:
        for receiver in self._ranks:
            self._queues[sender, receiver].put(value)


class Ranks:
    def __init__(self, make: Callable[[Setup], Any], setup: Setup) -> None:
        self._collective = collective = Collective(setup.ranks)

        def make_rank(rank: int) -> Any:
            allgather = partial(collective.allgather, rank)
            return make(RankSetup(**vars(setup), rank=rank, allgather=allgather))

        self._managers = collective.run(make_rank)
        width = -(-64 // setup.ranks)
        self._shares = [
            np.uint64(((2**width - 1) << rank * width) % 2**64) for rank in range(setup.ranks)
        ]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        methods = [getattr(manager, name) for manager in self._managers]

        def call(*arguments: object) -> Any:
            answers = self._collective.run(lambda rank: methods[rank](*deepcopy(arguments)))
            if name == "admit" and len(set(answers)) > 1:
                raise RuntimeError(f"the ranks disagree on the hit: {answers}")
            return answers[0]

        return call

    def write(
        self, layer: int, plane: int, slots: NDArray[np.int64], bits: NDArray[np.uint64]
    ) -> None:
        for manager, share in zip(self._managers, self._shares, strict=True):
            manager.write(layer, plane, slots, bits & share)

    def read(self, layer: int, plane: int, slots: NDArray[np.int64]) -> NDArray[np.uint64]:
        shares = [manager.read(layer, plane, slots) for manager in self._managers]
        return np.asarray(np.bitwise_or.reduce(shares))

    def read_tier(self, pool: int, layer: int, slots: NDArray[np.int64]) -> NDArray[np.uint64]:
        shares = [manager.read_tier(pool, layer, slots) for manager in self._managers]
        return np.asarray(np.bitwise_or.reduce(shares))

    def close(self) -> None:
        self._collective.run(lambda rank: self._managers[rank].close())
        self._collective.close()


def create(make: Callable[[Setup], Any], setup: Setup) -> Any:
    """Make one manager for each rank, or a single one if the suite's connector is attached.

    That connector follows one script, which several copies could not share.
    """
    make = partial(made_for_device, make)
    if len(setup.rank_bytes) > 1:
        setup = replace(setup, ranks=len(setup.rank_bytes))
    return Ranks(make, setup) if setup.ranks > 1 and not setup.connector else make(setup)
