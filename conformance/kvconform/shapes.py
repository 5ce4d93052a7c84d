"""Named mixes of layers. Each is a function of the block size."""

from collections.abc import Callable

from kvconform.protocol import Layer

SHAPES: dict[str, Callable[[int], tuple[Layer, ...]]] = {
    "llama": lambda block: (Layer(), Layer()),
}
