"""The suite's reads and writes on a device, in few transfers.

A step reads and writes each plane of each layer several times. On a GPU, each of those would be
three blocking copies.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvconform.protocol import Setup

_LEAVE_TENSORS_ALONE = {"layout", "slots", "usage", "cached_pages", "probe"}
_LEAVE_TENSORS_ALONE |= {"take_stats", "request_stats", "take_events"}


def read_fingerprints(
    words: NDArray[Any], plane: int, slots: NDArray[np.int64]
) -> NDArray[np.uint64]:
    """Read these slots from a layer's array, which has the shape that `Manager.words` gives."""
    pages, offsets = np.divmod(slots, words.shape[2])
    return np.asarray(words[pages, plane, offsets].view(np.uint64)[:, 0])


class Batching:
    """Between two calls that may touch the tensors, each layer is fetched once and written once.

    Only the slots that were written go back, as a copy into other pages may still be under way.
    """

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._on_host: dict[int, NDArray[Any]] = {}
        self._written: dict[int, list[NDArray[np.int64]]] = defaultdict(list)
        """The pages, planes and offsets of each pending write, by layer."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method: Callable[..., Any] = getattr(self._manager, name)
        if name in _LEAVE_TENSORS_ALONE:
            return method

        def call(*arguments: object) -> Any:
            self._write_back()
            try:
                return method(*arguments)
            finally:
                self._on_host.clear()

        return call

    def read(self, layer: int, plane: int, slots: NDArray[np.int64]) -> NDArray[np.uint64]:
        return read_fingerprints(self._fetch(layer), plane, slots)

    def write(
        self, layer: int, plane: int, slots: NDArray[np.int64], fingerprints: NDArray[np.uint64]
    ) -> None:
        words = self._fetch(layer)
        pages, offsets = np.divmod(slots, words.shape[2])
        words[pages, plane, offsets] = fingerprints.view(words.dtype).reshape(-1, words.shape[3])
        self._written[layer].append(np.stack([pages, np.full_like(pages, plane), offsets]))

    def _fetch(self, layer: int) -> NDArray[Any]:
        if layer not in self._on_host:
            self._on_host[layer] = self._manager.words(layer).to("cpu", copy=True).numpy()
        return self._on_host[layer]

    def _write_back(self) -> None:
        for layer, writes in self._written.items():
            places = np.concatenate(writes, axis=1)
            values = self._on_host[layer][tuple(places)]
            words = self._manager.words(layer)
            on_device = self._manager.backend.storage.upload(np.vstack([places, values.T]))
            words[tuple(on_device[:3])] = on_device[3:].T.to(words.dtype)
        self._written.clear()


def made_for_device(make: Callable[[Setup], Any], setup: Setup) -> Any:
    """Make a manager, and wrap it in `Batching` if a `--device` is given.

    That includes `--device=cpu`, so that a machine without a GPU can test the wrapper.
    """
    manager = make(setup)
    return Batching(manager) if setup.device and hasattr(manager, "words") else manager
