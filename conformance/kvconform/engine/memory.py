"""Where fingerprints are kept: in the backend's tensors, or in arrays of the suite's own."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvconform.engine.backend import Backend
from kvconform.engine.fingerprint import Words
from kvconform.engine.forms import require_form
from kvconform.protocol import Copy, Layer

Slots = NDArray[np.int64]
Plane = tuple[int, int]
"""A layer, and 0 for its keys or 1 for its values."""


class Memory(Protocol):
    def planes(self, group: int) -> list[Plane]: ...

    def read(self, plane: Plane, slots: Slots) -> Words: ...

    def write(self, plane: Plane, slots: Slots, values: Words) -> None: ...

    def apply(self, copies: Sequence[Copy]) -> None: ...


class SuiteMemory:
    """A word per slot. A listed copy moves all of a group's layers, so the first stands for all."""

    def __init__(self, backend: Backend) -> None:
        pools, self._groups = backend.layout.pools, backend.layout.groups
        self._pools = [np.zeros(backend.slot_count(i), np.uint64) for i in range(len(pools))]
        self._by_layer = {group.layers[0]: self._pools[group.pool] for group in self._groups}

    def planes(self, group: int) -> list[Plane]:
        return [(self._groups[group].layers[0], 0)]

    def read(self, plane: Plane, slots: Slots) -> Words:
        return self._by_layer[plane[0]][slots]

    def write(self, plane: Plane, slots: Slots, values: Words) -> None:
        self._by_layer[plane[0]][slots] = values

    def apply(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            moved = self._pools[copy.pool][copy.source : copy.source + copy.count]
            target = self._pools[copy.pool if copy.target_pool is None else copy.target_pool]
            target[copy.target : copy.target + copy.count] = moved


class BackendMemory:
    def __init__(self, backend: Backend, layers: Sequence[Layer]) -> None:
        self._backend = backend
        self._planes = [
            [(index, plane) for index in group.layers for plane in range(layers[index].planes)]
            for group in backend.layout.groups
        ]

    def planes(self, group: int) -> list[Plane]:
        return self._planes[group]

    def read(self, plane: Plane, slots: Slots) -> Words:
        words: Words = self._backend.call("read", *plane, slots)
        sound = isinstance(words, np.ndarray) and words.dtype == np.uint64
        require_form(sound and words.shape == slots.shape, "read", "a uint64 per slot", words)
        return words

    def write(self, plane: Plane, slots: Slots, values: Words) -> None:
        self._backend.call("write", *plane, slots, values)

    def apply(self, copies: Sequence[Copy]) -> None:
        require_form(not copies, "reserve", "no listed copies from an owner of tensors", copies)
