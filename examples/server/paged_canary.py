"""The canary's forward pass in integers, with its entries in the slots that a manager names."""

from collections.abc import Sequence

import numpy as np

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
from kvconform.protocol import Copy, Layer, Manager

LAYERS = {
    "full": Layer("full"),
    "window": Layer("window", window=WINDOW),
    "convolution": Layer("recurrent"),
}
_STATE = 2
"""A convolution's state is the values of this many tokens. An attention entry is one number."""


class PagedCanary:
    def __init__(self, family: Family, manager: Manager) -> None:
        self._family, self._manager = family, manager
        layout, layers = manager.layout(), range(len(family.layers))
        self.pools = [
            np.zeros(((p.pages + p.reserved) * p.slots_per_page, len(layers), _STATE, _STATE), int)
            for p in layout.pools
        ]
        self._groups = {n: index for index, group in enumerate(layout.groups) for n in group.layers}
        self._entries = {n: self.pools[layout.groups[self._groups[n]].pool][:, n] for n in layers}
        self._distances = [np.array([family.distances(n, mode) for mode in MODES]) for n in layers]
        self._tables = [
            np.array([value_table(n, kv_head_of(n, read)) for read in range(READS)]) for n in layers
        ]

    def copy(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            source = self.pools[copy.pool][copy.source :][: copy.count]
            target = self.pools[copy.pool if copy.target_pool is None else copy.target_pool]
            target[copy.target :][: copy.count] = 0 if copy.source is None else source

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
        entries = self._entries[layer][:, 0, 0]
        entries[slots[span.start - first :]] = numbers
        positions = np.arange(span.start, span.stop)[:, None] - self._distances[layer][modes]
        found = entries[slots[positions.clip(min=0) - first]]
        values: Integers = self._tables[layer][np.arange(READS), found]
        return values

    def _convolve(self, request: str, layer: int, span: range, numbers: Integers) -> Integers:
        states = self._entries[layer]
        before = np.zeros((_STATE, _STATE), int)
        if span.start:
            before = states[self._slots(request, layer, span.start - 1, span.start)[0]]
        values = np.concatenate([before, self._tables[layer][:_STATE, numbers].T])
        states[self._slots(request, layer, span.stop - 1, span.stop)[0]] = values[-_STATE:]
        return np.stack([values[1:-1, 0], values[:-2, 1]], axis=1)

    def _slots(self, request: str, layer: int, start: int, stop: int) -> Integers:
        return np.asarray(self._manager.slots(request, self._groups[layer], start, stop))
