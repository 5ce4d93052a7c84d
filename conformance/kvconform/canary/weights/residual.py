"""What each channel of the residual stream holds, and how signs stand for numbers.

A *mask* picks some bits of a number, and its *sign* is -1 if an odd count of them is set. The sign
of an XOR of numbers is the product of their signs. The 32 signs of a five-bit number also do the
work of a one-hot code: any table of that number is a matrix on them.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvconform.canary.families import Family
from kvconform.canary.tables import MARKS, NUMBERS, Integers, value_table
from kvconform.canary.vocabulary import MODES

Floats = NDArray[np.float64]
Tensors = dict[str, Floats]
"""Tensors by their names in GGUF, which are the same for every architecture."""

LARGE = 256.0
SMALL = 1 / 16
"""One channel holds `LARGE`, and signals are `SMALL`. That makes every RMSNorm a fixed scale."""
NORM_EPSILON = 1e-6

BIT_MASKS = 1 << np.arange(10)
"""The bits of a payload: five of the number, then five of the marks."""
MASKS = np.concatenate([np.arange(1, NUMBERS), BIT_MASKS[5:]])
"""What a layer is given: every sign of the number, and the bits of the marks."""

CONSTANT, SPARE, IS_START, IS_WORD = range(4)
MODE = 4 + np.arange(len(MODES))
OUTPUT_MODE = MODE + len(MODES)
OUTPUT_BITS = OUTPUT_MODE[-1] + 1 + np.arange(len(BIT_MASKS))
"""The channels for the bits of the next token.

The embedding is tied, so they begin as the token's own bits. The last MLP drowns those out.
"""

_ALL_NUMBERS = np.arange(NUMBERS)


def width_of(family: Family) -> int:
    """The hidden size. For a model with states, servers require that of all heads together."""
    return 256 if family.name in ("llama", "gemma3") else 1024


def channels_of(layer: int) -> Integers:
    """Where the layer finds the signs of `MASKS`, and adds to them the signs that it reads."""
    channels: Integers = OUTPUT_BITS[-1] + 1 + layer * len(MASKS) + np.arange(len(MASKS))
    return channels


def signs(masks: ArrayLike, numbers: ArrayLike) -> Floats:
    """The sign of each mask for each number, with the masks along the first axis."""
    picked = np.bitwise_and.outer(masks, numbers)
    bits_set = sum((picked & bit) > 0 for bit in BIT_MASKS)
    return np.where(bits_set % 2, -1.0, 1.0)


def value_projection(width: int, layer: int, kv_head: int, adapter: int = 0) -> Floats:
    """From the normed residual to the 32 signs of the value. The first of those is always 1."""
    table = value_table(layer, kv_head)[_ALL_NUMBERS ^ adapter]
    matrix = np.zeros((NUMBERS, width))
    matrix[:, [CONSTANT, *channels_of(layer)[: NUMBERS - 1]]] = _as_matrix(table, _ALL_NUMBERS)
    return matrix


def output_projection(width: int, layer: int, read: int) -> Floats:
    """From the 32 signs of a value to what this read adds to the residual."""
    table = MARKS[read] * NUMBERS + _ALL_NUMBERS
    matrix = np.zeros((width, NUMBERS))
    matrix[channels_of(layer)] = SMALL * _as_matrix(table, MASKS)
    return matrix


def unit_norm(width: int) -> Floats:
    """The weights of an RMSNorm after which the constant is 1, and so is each signal."""
    weights = np.full(width, root_mean_square(width) / SMALL)
    weights[CONSTANT] = root_mean_square(width) / LARGE
    return weights


def root_mean_square(width: int) -> float:
    return float(LARGE / np.sqrt(width))


def _as_matrix(table: Integers, masks: Integers) -> Floats:
    """From the 32 signs of a number to these signs of `table[number]`."""
    return signs(masks, table) @ signs(_ALL_NUMBERS, _ALL_NUMBERS).T / NUMBERS
