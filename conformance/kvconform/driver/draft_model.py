"""What a draft model's layers hold: for each position, a fingerprint that has the next token too.

A step writes the entry of a request's last position, and the suite tells the token that was sampled
there only later. So the entry is written as a mark that is the request's own. Once the token is
known, the mark counts as the fingerprint for it, wherever the manager has copied it by then.
"""

from collections import defaultdict
from itertools import count
from typing import NamedTuple

import numpy as np

from kvconform.driver.fingerprints import Fingerprints, digest
from kvconform.driver.state import Access, Seq


class _Mark(NamedTuple):
    value: int
    position: int
    prefix: int
    """The fingerprint of the tokens up to that position. Drafts among them may be rejected."""


class DraftModel:
    """The marks and their meanings. Managers on one store share them, as they share their KV."""

    def __init__(self) -> None:
        serial = count()
        self._salts: dict[Seq, np.uint64] = defaultdict(lambda: np.uint64(digest(next(serial))))
        self._open: dict[Seq, set[_Mark]] = defaultdict(set)
        self._meanings: dict[int, int] = {}

    def expected(self, access: Access) -> Fingerprints:
        """The fingerprint of the next position, or a mark where its token may yet change."""
        seq = access.seq
        is_known = access.positions + 1 < len(seq.tokens) - seq.drafts
        values = access.values ^ self._salts[seq]
        values[is_known] = seq.fingerprints[access.positions[is_known] + 1]
        for index in np.flatnonzero(~is_known).tolist():
            position = int(access.positions[index])
            depth = len(seq.path_to(position - len(seq.tokens) + seq.drafts))
            final = len(seq.tokens) - seq.drafts - 1 + depth  # Where it lies if it is accepted.
            self._open[seq].add(_Mark(int(values[index]), final, int(access.values[index])))
        return values

    def note_new_tokens(self, seq: Seq) -> None:
        """The request has been given a token, or has kept some of its drafts."""
        settled = {mark for mark in self._open.get(seq, ()) if mark.position + 1 < len(seq.tokens)}
        for value, position, prefix in settled:
            if seq.fingerprints[position] == prefix:
                self._meanings[value] = int(seq.fingerprints[position + 1])
        if settled:
            self._open[seq] -= settled

    def meaning_of(self, found: Fingerprints) -> Fingerprints:
        return np.array([self._meanings.get(value, value) for value in found.tolist()], np.uint64)
