"""The canary's forward pass in integers, with its entries in the slots that a manager names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvconform.canary.families import WINDOW, Family
from kvconform.canary.tables import (
    FIRST_NUMBERS,
    MARKS,
    NUMBERS,
    READS,
    Integers,
    kv_head_of,
    value_table,
)
from kvconform.canary.vocabulary import MODES, mode_of
from kvconform.protocol import Copy, Layer, Layout, Manager

LAYERS = {
    "full": Layer("full"),
    "window": Layer("window", window=WINDOW),
    "convolution": Layer("recurrent"),
}
_STATE = 2
"""A convolution's state is the values of this many tokens. An attention entry is one number.

Either fits in the 64 bits of a slot.
"""


class ListedMemory:
    """Holds the entries for a manager that has no tensors, and makes the copies that it lists."""

    def __init__(self, layout: Layout, layers: int) -> None:
        self.pools = [
            np.zeros(((pool.pages + pool.reserved) * pool.slots_per_page, layers), np.uint64)
            for pool in layout.pools
        ]
        self._by_layer = {
            layer: self.pools[group.pool][:, layer]
            for group in layout.groups
            for layer in group.layers
        }

    def read(self, layer: int, plane: int, slots: Integers) -> NDArray[np.uint64]:
        return self._by_layer[layer][slots]

    def write(self, layer: int, plane: int, slots: Integers, bits: NDArray[np.uint64]) -> None:
        self._by_layer[layer][slots] = bits

    def copy(self, copy: Copy) -> None:
        source = self.pools[copy.pool][copy.source :][: copy.count]
        target = self.pools[copy.pool if copy.target_pool is None else copy.target_pool]
        target[copy.target :][: copy.count] = 0 if copy.source is None else source


class PagedCanary:
    def __init__(self, family: Family, manager: Manager, *, has_tensors: bool = False) -> None:
        self._family, self._manager = family, manager
        layout, layers = manager.layout(), range(len(family.layers))
        self.memory: Any = manager if has_tensors else ListedMemory(layout, len(layers))
        self._groups = {n: index for index, group in enumerate(layout.groups) for n in group.layers}
        self._distances = [np.array([family.distances(n, mode) for mode in MODES]) for n in layers]
        self._tables = [
            np.array([value_table(n, kv_head_of(n, read)) for read in range(READS)]) for n in layers
        ]

    def copy(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            self.memory.copy(copy)

    def forward(self, request: str, tokens: Sequence[int], span: range, adapter: int) -> int:
        """Computes these positions, and returns the payload of the token after the last."""
        ids = tokens[span.start : span.stop]
        modes = [mode_of(token) for token in ids]
        numbers, marks = FIRST_NUMBERS[ids], 0
        for layer, kind in enumerate(self._family.layers):
            if kind == "convolution":
                values = self._convolve(request, layer, span, numbers)
            else:
                values = self._attend(request, layer, span, numbers ^ adapter, modes)
            numbers = numbers ^ np.bitwise_xor.reduce(values, axis=1)
            marks ^= np.bitwise_xor.reduce(MARKS[np.arange(values.shape[1]), values[-1]])
        return int(marks * NUMBERS + numbers[-1])

    def _attend(
        self, request: str, layer: int, span: range, numbers: Integers, modes: list[int]
    ) -> Integers:
        first = max(0, span.start + 1 - WINDOW) if self._family.layers[layer] == "window" else 0
        slots = self._slots(request, layer, first, span.stop)
        self.memory.write(layer, 0, slots[span.start - first :], numbers.astype(np.uint64))
        positions = np.arange(span.start, span.stop)[:, None] - self._distances[layer][modes]
        wanted = slots[positions.clip(min=0) - first]
        found = self.memory.read(layer, 0, wanted.ravel()).reshape(wanted.shape).astype(int)
        values: Integers = self._tables[layer][np.arange(READS), found]
        return values

    def _convolve(self, request: str, layer: int, span: range, numbers: Integers) -> Integers:
        before = np.zeros((_STATE, _STATE), int)
        if span.start:
            slot = self._slots(request, layer, span.start - 1, span.start)
            before = self.memory.read(layer, 0, slot).view(np.int16).reshape(_STATE, _STATE)
        values = np.concatenate([before, self._tables[layer][:_STATE, numbers].T])
        state = values[-_STATE:].astype(np.int16).ravel().view(np.uint64)
        self.memory.write(layer, 0, self._slots(request, layer, span.stop - 1, span.stop), state)
        return np.stack([values[1:-1, 0], values[:-2, 1]], axis=1)

    def _slots(self, request: str, layer: int, start: int, stop: int) -> Integers:
        return np.asarray(self._manager.slots(request, self._groups[layer], start, stop))
