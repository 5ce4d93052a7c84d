"""Named mixes of layers. Each is a function of the block size."""

from collections.abc import Callable
from dataclasses import replace

from kvconform.protocol import Layer

FULL, STATE = Layer(), Layer("recurrent")


def _window(size: int, sinks: int = 0) -> Layer:
    return Layer("window", window=max(2, size), sinks=sinks)


def _deepseek_v4(block: int) -> tuple[Layer, ...]:
    """A window, two compressed caches, and each compressor's state as a window, all keys only.

    With blocks of 128 the ratios are the model's own, 4 and 128. The finer compressor overlaps,
    so its state is twice as long.
    """
    fine = max(1, min(4, block // 2))
    windows = [_window(size) for size in (block, 2 * fine, block)]
    compressed = [Layer("compressed", ratio=ratio) for ratio in (fine, block)]
    return tuple(replace(layer, keys_only=True) for layer in windows + compressed)


SHAPES: dict[str, Callable[[int], tuple[Layer, ...]]] = {
    "llama": lambda block: (FULL, FULL),
    "gemma": lambda block: (_window(2 * block), _window(2 * block), FULL),
    "mamba-hybrid": lambda block: (STATE, STATE, FULL),
    "deepseek-v4": _deepseek_v4,
    "short-window": lambda block: (FULL, _window(block // 2)),
    "block-window": lambda block: (FULL, _window(block)),
    "two-windows": lambda block: (_window(block + 1), _window(3 * block - 1)),
    "window-only": lambda block: (_window(block + block // 2 + 1),),
    "sinks": lambda block: (_window(block + 2, sinks=block + 1),),
    "state-only": lambda block: (STATE,),
    "three-kinds": lambda block: (FULL, _window(block + 2), STATE),
}
