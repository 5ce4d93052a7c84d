"""A model whose keys, values and states are fingerprints. It uses its caches as mlx-lm's own do.

A cache pads, rolls and rotates its columns. So each column carries the position that the cache's
offset gave it, as RoPE would, and a read finds it by that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.base import create_attention_mask, create_causal_mask, create_ssm_mask
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache
from numpy.typing import NDArray

from kvconform.protocol import Layer

Bits = NDArray[np.uint64]
Plane = tuple[int, int]
"""A layer, and 0 for its keys or 1 for its values."""


@dataclass
class Step:
    """One request's part in a forward pass."""

    span: range
    written: dict[Plane, Bits] = field(default_factory=dict)
    """A value for each position of the span."""
    attended: dict[Plane, Bits] = field(default_factory=dict)
    """All that the mask lets its tokens see, in the order of positions."""


class Model:
    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers
        self.steps: Sequence[Step] = ()
        """The `Step` of each row of the next forward pass."""

    def make_cache(self) -> list[Any]:
        return [_new_cache(layer) for layer in self.layers]

    def __call__(self, inputs: Any, cache: Sequence[Any]) -> None:
        for index, (layer, its_cache) in enumerate(zip(self.layers, cache, strict=True)):
            run = self._recur if layer.kind == "recurrent" else self._attend
            run(index, inputs, its_cache)

    def _attend(self, layer: int, inputs: Any, cache: Any) -> None:
        (rows, length), window = inputs.shape, self.layers[layer].window or None
        # A mask grows with the square of a prompt. Without a window, its first row tells the rest.
        queries = length if window else 1
        mask = create_attention_mask(inputs[:, :queries], cache, window_size=window)
        positions = np.array(cache.offset).reshape(-1, 1) + np.arange(length)
        planes = (_columns(self._written((layer, plane), length), positions) for plane in (0, 1))
        fetched = [np.array(plane) for plane in cache.update_and_fetch(*planes)]
        earlier = fetched[0].shape[2] - length
        if isinstance(mask, str):
            mask = create_causal_mask(queries, offset=earlier)
        shape = rows, 1, queries, earlier + queries
        sees = np.broadcast_to(True if mask is None else np.asarray(mask), shape)
        for row, step in enumerate(self.steps):
            seen = sees[row, 0, : len(step.span)].any(axis=0)
            seen = np.append(seen, np.arange(queries, length) < len(step.span))
            for plane, columns in enumerate(fetched):
                step.attended[layer, plane] = _in_order(columns[row, 0, seen])

    def _recur(self, layer: int, inputs: Any, cache: Any) -> None:
        """The new state is that of the last token which the mask lets in."""
        rows, length = inputs.shape
        mask = create_ssm_mask(inputs, cache)
        counts = np.broadcast_to(True if mask is None else np.array(mask), (rows, length))
        last = length - 1 - counts[:, ::-1].argmax(axis=1)
        cache[0] = mx.array(_halves(self._written((layer, 0), length)[np.arange(rows), last]))
        cache.advance(length)

    def _written(self, plane: Plane, length: int) -> Bits:
        """The fingerprints that the suite has written for this plane, by row, padded with 0."""
        bits = np.zeros((len(self.steps), length), np.uint64)
        for row, step in zip(bits, self.steps, strict=True):
            row[: len(step.span)] = step.written.get(plane, 0)
        return bits


def held(cache: Any, plane: int, first: int) -> Bits:
    """What one request's cache has from this position on, in order. A state is one value."""
    if cache.empty():
        return np.empty(0, np.uint64)
    if isinstance(cache, ArraysCache):
        return _joined(np.array(cache[0]))
    columns = np.array(cache.keys_and_values()[plane])[0, 0]
    return _in_order(columns[columns[:, 0] > first])


def _new_cache(layer: Layer) -> Any:
    if layer.kind == "recurrent":
        return ArraysCache(size=1)
    return RotatingKVCache(max_size=layer.window) if layer.kind == "window" else KVCache()


def _columns(bits: Bits, positions: NDArray[np.int64]) -> Any:
    """Pack each position and its fingerprint into one head.

    Positions count from 1, because padding is 0.
    """
    columns = np.concatenate([(positions + 1).astype(np.uint32)[..., None], _halves(bits)], axis=-1)
    return mx.array(columns[:, None])


def _in_order(columns: NDArray[np.uint32]) -> Bits:
    return _joined(columns[np.argsort(columns[:, 0], kind="stable"), 1:])


def _halves(bits: Bits) -> NDArray[np.uint32]:
    """Split each fingerprint into two 32-bit words, as some of MLX's kernels take no wider type."""
    return bits[..., None].view(np.uint32)


def _joined(halves: NDArray[np.uint32]) -> Bits:
    return np.ascontiguousarray(halves).view(np.uint64)[..., 0]
