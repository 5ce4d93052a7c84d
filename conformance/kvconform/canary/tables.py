"""The fixed tables of the canary's function. All work on numbers of five bits."""

from functools import cache
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from kvconform.canary import vocabulary

Integers = NDArray[np.int64]

NUMBERS = 32
READS = 16
"""How many entries a layer reads for one token. Each query head makes one read."""
KV_HEADS = 4
ADAPTERS = (1, 2)
"""The LoRA adapters. Each XORs its own number into what the attention layers cache."""


def _shuffled(name: str) -> Integers:
    """A permutation of the numbers. Sorting by a hash makes it the same in every release."""
    order = sorted(range(NUMBERS), key=lambda number: sha256(f"{name} {number}".encode()).digest())
    return np.array(order)


def _first_numbers() -> Integers:
    group, payload = np.divmod(np.arange(vocabulary.SIZE), vocabulary.PAYLOADS)
    high, low = np.divmod(payload, NUMBERS)
    numbers: Integers = low ^ _shuffled("embedding")[high] ^ group
    return numbers


def _marks() -> Integers:
    """Row `n` is `n` steps of a five-bit shift register, which passes through 31 states."""
    rows = [np.arange(NUMBERS)]
    while len(rows) < READS:
        shifted = rows[-1] << 1
        rows.append(np.where(shifted >= NUMBERS, shifted ^ 0b100101, shifted))
    return np.array(rows)


FIRST_NUMBERS = _first_numbers()
"""By token, the number with which it enters the first layer."""
MARKS = _marks()
"""By read and value. For any value but 0, the 16 reads have 16 different marks."""


@cache
def value_table(layer: int, kv_head: int) -> Integers:
    """By a position's number, the value that this head caches for it."""
    return _shuffled(f"value {layer} {kv_head}")


def kv_head_of(layer: int, read: int) -> int:
    """A read's KV head rotates with the layer, so a sweep reads each position from every one."""
    return (read + layer) % KV_HEADS
