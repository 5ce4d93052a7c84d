"""Where fingerprints are kept: in the backend's tensors, or in arrays of the suite's own."""

from collections.abc import Sequence

import numpy as np

from kvconform.driver.backend import Backend
from kvconform.driver.fingerprints import Fingerprints
from kvconform.driver.state import Slots
from kvconform.driver.validation import malformed
from kvconform.protocol import Copy, Layer, ReadingTiers
from kvconform.protocol.messages import target_pool_of

Plane = tuple[int, int]
"""A layer, and 0 for its keys, 1 for its values, or 2 and 3 for their scales."""


class SuiteMemory:
    """The suite's own arrays, for a manager without `tensors`.

    A listed copy moves all of a group's layers, so only the first layer of each model is kept.
    """

    def __init__(self, backend: Backend, layers: Sequence[Layer]) -> None:
        models = 2 if any(layer.is_draft for layer in layers) else 1
        self._pools = [np.zeros((models, count), np.uint64) for count in backend.slot_counts]
        """Each has a row for the target model, and one for any draft model."""
        self._by_layer: dict[int, Fingerprints] = {}
        self.planes: list[list[Plane]] = []
        for group in backend.layout.groups:
            firsts = {layers[index].is_draft: index for index in reversed(group.layers)}
            for is_draft, index in firsts.items():
                self._by_layer[index] = self._pools[group.pool][int(is_draft)]
            self.planes.append([(index, 0) for index in sorted(firsts.values())])

    def read(self, plane: Plane, slots: Slots) -> Fingerprints:
        return self._by_layer[plane[0]][slots]

    def write(self, plane: Plane, slots: Slots, values: Fingerprints) -> None:
        self._by_layer[plane[0]][slots] = values

    def read_pool(self, group: int, pool: int, slots: Slots) -> Fingerprints:
        return np.asarray(self._pools[pool][0, slots])

    def apply(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            target = self._pools[target_pool_of(copy)]
            cells = target[:, copy.target : copy.target + copy.count]
            if copy.source is None:
                cells[:] = 0
            else:
                cells[:] = self._pools[copy.pool][:, copy.source : copy.source + copy.count]


class BackendMemory:
    def __init__(self, backend: Backend, layers: Sequence[Layer]) -> None:
        self._backend = backend
        self.planes = [
            [(index, plane) for index in group.layers for plane in range(layers[index].planes)]
            for group in backend.layout.groups
        ]

    def read(self, plane: Plane, slots: Slots) -> Fingerprints:
        return _bits("read", self._backend.call("read", *plane, slots), slots)

    def write(self, plane: Plane, slots: Slots, values: Fingerprints) -> None:
        self._backend.call("write", *plane, slots, values)

    def read_pool(self, group: int, pool: int, slots: Slots) -> Fingerprints:
        """Read the group's first plane, in its own pool or in another."""
        layer, plane = self.planes[group][0]
        if pool == self._backend.layout.groups[group].pool:
            return self.read((layer, plane), slots)
        self._backend.require(ReadingTiers, "a cached page outside its group's pool")
        return _bits("read_tier", self._backend.call("read_tier", pool, layer, slots), slots)

    def apply(self, copies: Sequence[Copy]) -> None:
        raise malformed(
            "reserve or accept_path", "no listed copies from an owner of tensors", copies
        )


def _bits(call: str, found: object, slots: Slots) -> Fingerprints:
    if isinstance(found, np.ndarray) and (found.dtype, found.shape) == (np.uint64, slots.shape):
        return found
    raise malformed(call, "a uint64 per slot", found)
