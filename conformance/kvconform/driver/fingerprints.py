"""64-bit stand-ins for KV. Each depends on all that real KV at its position would depend on."""

import hashlib
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from kvconform.protocol import Media, Scope

Fingerprints = NDArray[np.uint64]


def digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The splitmix64 finaliser."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def token_keys(tokens: Sequence[int], media: Sequence[Media]) -> list[int]:
    """What the model sees at each position: the token, or the media behind it."""
    keys = list(tokens)
    for item in media:
        for position in range(max(0, item.start), min(item.stop, len(keys))):
            keys[position] = digest(item.digest, position - item.start, keys[position])
    return keys


def fingerprints(model: str, scope: Scope, keys: Sequence[int]) -> Fingerprints:
    """A fingerprint for each position, over the model, the scope and every token key up to it.

    This is a running sum of mixed terms. A polynomial hash modulo 2**64 would not do: Thue-Morse
    sequences of 1,024 tokens collide under it.
    """
    seed = np.uint64(digest(model, scope.lora_id, scope.salt))
    positions = np.arange(len(keys), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return np.cumsum(_mix(np.array(keys, np.uint64) ^ _mix(positions + seed)), dtype=np.uint64)


@cache
def plane_mask(layer: int, plane: int) -> np.uint64:
    """A mask that is XORed into fingerprints, to tell the layers apart and keys from values."""
    return np.uint64(digest(layer, plane))
