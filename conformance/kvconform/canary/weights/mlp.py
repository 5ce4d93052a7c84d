"""The MLP, which turns each sum of signs into their product, and so completes the XOR."""

from collections.abc import Iterator

import numpy as np

from kvconform.canary.families import Family
from kvconform.canary.tables import READS
from kvconform.canary.vocabulary import MODES, modes_after
from kvconform.canary.weights import residual
from kvconform.canary.weights.residual import CONSTANT, Tensors

NEURONS = 1280
OUTPUT = 2.0
"""The magnitude with which the last layer writes each bit of the next token."""
_MODE_OUTPUTS = (2 * OUTPUT, 2 * OUTPUT * 31 / 32)
"""The magnitudes with which the last layer writes the first and second choice of next mode."""

_GAIN = 64
"""With this gain, SiLU and GELU are both a ReLU."""
_RAMP = 0.5
"""The width of a step of the square wave. The flat parts between steps remove rounding errors."""


class _Neurons:
    def __init__(self, width: int) -> None:
        self.gate = np.zeros((NEURONS, width))
        self.up = np.zeros((NEURONS, width))
        self.up[:, CONSTANT] = 1 / _GAIN
        self.down = np.zeros((width, NEURONS))
        self._unused = iter(range(NEURONS))

    def relu(self, channel: int, factor: float = 1, threshold: float = 0) -> int:
        """A new neuron, whose output is `max(0, factor * channel - threshold)`."""
        neuron = next(self._unused)
        self.gate[neuron, channel] += _GAIN * factor
        self.gate[neuron, CONSTANT] -= _GAIN * threshold
        return neuron


def mlp(family: Family, layer: int) -> Tensors:
    neurons = _Neurons(residual.width_of(family))
    one = neurons.relu(CONSTANT)
    sums = residual.channels_of(layer)
    if layer + 1 < len(family.layers):
        products, size = residual.channels_of(layer + 1), residual.SMALL
    else:
        sums = sums[np.isin(residual.MASKS, residual.BIT_MASKS)]
        products, size = residual.OUTPUT_BITS, OUTPUT
        _choose_the_next_mode(neurons)
    for source, target in zip(sums, products, strict=True):
        neurons.down[target, one] = -size  # A sum of -1 has a product of -1.
        for side, threshold, slope in _square_wave():
            neurons.down[target, neurons.relu(source, side, threshold)] = size * slope
    return {
        "ffn_gate.weight": neurons.gate,
        "ffn_up.weight": neurons.up,
        "ffn_down.weight": neurons.down,
    }


def _square_wave() -> Iterator[tuple[int, float, float]]:
    """Yield the side, threshold and slope of each ReLU that turns a sum of signs into a product.

    The product of 17 signs is 1 if their sum is 1, 5, 9... or -3, -7..., and otherwise -1. That is
    a step at each even number, and a step is two ReLUs. Each faces away from zero, so that few of
    them are on.
    """
    for step in range(-READS, READS + 1, 2):
        side = 1 if step >= 0 else -1
        rise = side * (2 if step % 4 == 0 else -2)
        yield side, abs(step) - _RAMP / 2, rise / _RAMP
        yield side, abs(step) + _RAMP / 2, -rise / _RAMP


def _choose_the_next_mode(neurons: _Neurons) -> None:
    for mode in MODES:
        neuron = neurons.relu(residual.MODE[mode])
        for following, size in zip(modes_after(mode), _MODE_OUTPUTS, strict=False):
            neurons.down[residual.OUTPUT_MODE[following], neuron] = size
