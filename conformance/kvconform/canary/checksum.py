"""What the canary must say, in integers. Nothing here knows of weights, floats or softmax."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from kvconform.canary import vocabulary
from kvconform.canary.families import ATTENTION, MAMBA_KERNEL, REGISTER_BITS, Family
from kvconform.canary.tables import (
    FIRST_NUMBERS,
    MARKS,
    NUMBERS,
    READS,
    Integers,
    kv_head_of,
    value_table,
)
from kvconform.canary.vocabulary import MODES, PAYLOADS, mode_of, modes_after, word

_MODES = np.array([mode_of(token) for token in range(vocabulary.SIZE)])
_NEXT_MODES = np.array([modes_after(mode)[0] for mode in MODES])


@dataclass(frozen=True)
class WrongToken:
    index: int
    """The token's index in the reply."""
    expected: int
    found: int
    suspects: dict[str, list[int]]
    """By kind of layer, the positions at which one wrong entry would give this very token."""


@dataclass(frozen=True)
class Canary:
    family: Family
    adapter: int = 0
    """The number of the LoRA adapter, or 0 for the base model."""

    def next_tokens(self, tokens: Sequence[int]) -> Integers:
        """The greedy token after each prefix of `tokens`."""
        ids = np.array(tokens)
        numbers = FIRST_NUMBERS[ids]
        marks = np.zeros_like(numbers)
        for layer, kind in enumerate(self.family.layers):
            positions = self._positions_read(layer, ids)
            reads = np.arange(positions.shape[1])
            cached = numbers ^ self.adapter if kind in ATTENTION else numbers
            values = _value_tables(layer)[reads, cached[positions.clip(min=0)]]
            values[positions < 0] = 0
            numbers = numbers ^ np.bitwise_xor.reduce(values, axis=1)
            marks = marks ^ np.bitwise_xor.reduce(MARKS[reads, values], axis=1)
        following: Integers = (1 + _NEXT_MODES[_MODES[ids]]) * PAYLOADS + marks * NUMBERS + numbers
        return following

    def reply(self, prompt: Sequence[int], length: int) -> list[int]:
        tokens = list(prompt)
        for _ in range(length):
            tokens.append(int(self.next_tokens(tokens)[-1]))
        return tokens[len(prompt) :]

    def wrong_tokens(self, prompt: Sequence[int], reply: Sequence[int]) -> list[WrongToken]:
        """Judge each token of the reply by the tokens before it, even if those are wrong."""
        tokens = [*prompt, *reply]
        following = self.next_tokens(tokens).tolist()
        wrong: list[WrongToken] = []
        for index, found in enumerate(reply):
            position = len(prompt) - 1 + index
            expected = following[position]
            modes = modes_after(mode_of(tokens[position]))
            if found not in [word(mode, expected % PAYLOADS) for mode in modes]:
                # Only the first wrong token gets suspects, as the later ones may follow from it.
                suspects = {} if wrong else self._suspects(tokens[: position + 1], expected, found)
                wrong.append(WrongToken(index, expected, found, suspects))
        return wrong

    def _suspects(self, tokens: Sequence[int], expected: int, found: int) -> dict[str, list[int]]:
        """Return, by kind of layer, the positions at which one wrong entry would give `found`.

        One wrong read XORs some error into the number, and `MARKS[read, error]` into the marks.
        """
        wrong_marks, error = divmod((expected ^ found) % PAYLOADS, NUMBERS)
        if not error or mode_of(expected) != mode_of(found):
            return {}
        reads = np.flatnonzero(MARKS[:, error] == wrong_marks)
        suspects: dict[str, list[int]] = {}
        for layer, kind in enumerate(self.family.layers):
            if kind in ATTENTION and len(reads):
                position = int(self._positions_read(layer, np.array(tokens))[-1, reads[0]])
                suspects[kind] = sorted({*suspects.get(kind, ()), position})
        return suspects

    def _positions_read(self, layer: int, ids: Integers) -> Integers:
        """The position that each read of each token looks at. It is negative for an empty state."""
        kind = self.family.layers[layer]
        if kind == "mamba":
            return _positions_in_registers(layer, ids)
        distances = _distances(self.family, layer)[_MODES[ids]]
        positions: Integers = np.arange(len(ids))[:, None] - distances
        return positions.clip(min=0) if kind in ATTENTION else positions


def _positions_in_registers(layer: int, ids: Integers) -> Integers:
    """The position whose value each Mamba register holds, after each token.

    A token sets the register that it names: to its own value, or to one of the three before it.
    """
    registers = np.arange(READS)
    named = (ids >> (REGISTER_BITS * layer)) % READS
    set_at = np.where(named[:, None] == registers, np.arange(len(ids))[:, None], -1)
    positions: Integers = np.maximum.accumulate(set_at) - registers % MAMBA_KERNEL
    return positions


@cache
def _distances(family: Family, layer: int) -> Integers:
    return np.array([family.distances(layer, mode) for mode in MODES])


@cache
def _value_tables(layer: int) -> Integers:
    return np.array([value_table(layer, kv_head_of(layer, read)) for read in range(READS)])
