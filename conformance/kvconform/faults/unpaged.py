"""A valid manager without pages, whose requests own their KV, and its faults."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np
from numpy.typing import NDArray

from kvconform import protocol
from kvconform.faults.bases import common_length
from kvconform.faults.registry import Variant, fault
from kvconform.protocol import Capability

_LONGEST = _MOST_REQUESTS = 2**24
_FULL_POOL = "full_pool_serves_what_it_has_not_evicted[shape=llama,edge=0,policy=all_reusable]"


@dataclass
class _Sequence:
    number: int
    tokens: list[int]
    position: int = 0
    kv: dict[int, dict[tuple[int, int], int]] = field(default_factory=lambda: defaultdict(dict))
    """By position, and then by layer and plane."""


class WithoutPages:
    """Keeps the last requests that have finished, and copies a hit out of the most alike."""

    def __init__(self, setup: protocol.Setup) -> None:
        self._setup, self._numbers = setup, count()
        self._live: dict[str, _Sequence] = {}
        self._by_number: dict[int, _Sequence] = {}
        self.entries: list[_Sequence] = []

    def layout(self) -> protocol.Layout:
        return protocol.Layout(
            self._setup.tokens_per_block,
            [protocol.Pool(self._setup.blocks, 1, reserved=_MOST_REQUESTS * _LONGEST)],
            [protocol.Group(range(len(self._setup.layers)))],
            protocol.Traits("finished", reuses_generated=True, has_pages=False),
        )

    def admit(self, request: protocol.Request) -> int:
        new = _Sequence(next(self._numbers), list(request.tokens))
        self._live[request.id] = self._by_number[new.number] = new
        matches = [(common_length(e.tokens, new.tokens[:-1]), e) for e in self.entries]
        new.position, entry = max(matches, key=lambda match: match[0], default=(0, new))
        self.copy(entry, new)
        return new.position

    def copy(self, entry: _Sequence, new: _Sequence) -> None:
        new.kv.update({position: dict(entry.kv[position]) for position in range(new.position)})

    def append(self, sampled: Mapping[str, int]) -> None:
        for name, token in sampled.items():
            self._live[name].tokens.append(token)

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        starts = {name: self._live[name].position for name in wanted}
        return protocol.Reservation({n: range(at, at + wanted[n]) for n, at in starts.items()})

    def slots(self, request: str, group: int, start: int, stop: int) -> Sequence[int]:
        first = self._live[request].number * _LONGEST
        return range(first + start, first + stop)

    def write(
        self, layer: int, plane: int, slots: NDArray[np.int64], bits: NDArray[np.uint64]
    ) -> None:
        for slot, value in zip(slots.tolist(), bits.tolist(), strict=True):
            self._cell(slot)[layer, plane] = value

    def read(self, layer: int, plane: int, slots: NDArray[np.int64]) -> NDArray[np.uint64]:
        return np.array([self._cell(s).get((layer, plane), 0) for s in slots.tolist()], np.uint64)

    def computed(self, granted: Mapping[str, range]) -> None:
        for name, span in granted.items():
            self._live[name].position = span.stop

    def release(self, request: str, reason: protocol.Reason) -> None:
        ended = self._by_number.pop(self._live.pop(request).number)
        if reason == "finished":
            del ended.tokens[ended.position :]
            self.keep(ended)

    def keep(self, ended: _Sequence) -> None:
        self.entries = [*self.entries, ended][-self._setup.blocks :]

    def usage(self) -> list[protocol.Usage]:
        return [protocol.Usage(0, len(self.entries), self._setup.blocks - len(self.entries))]

    def close(self) -> None:
        self.entries.clear()

    def _cell(self, slot: int) -> dict[tuple[int, int], int]:
        return self._by_number[slot // _LONGEST].kv[slot % _LONGEST]


_CAPABILITIES = {Capability.REUSE, Capability.PARTIAL_REUSE, Capability.TENSORS}
WITHOUT_PAGES = Variant(
    "without-pages", WithoutPages, frozenset(Capability) - _CAPABILITIES, memory="tensors"
)


@fault("hit-is-not-a-copy", "KV-1", "pool_turns_over_many_times[block=4]", base=WITHOUT_PAGES)
class HitIsNotACopy(WithoutPages):
    """A request goes on in the tensors of the entry that it hit."""

    def copy(self, entry: _Sequence, new: _Sequence) -> None:
        if new.position:
            new.kv = entry.kv


@fault("entries-go-while-some-are-free", "REUSE-3", _FULL_POOL, base=WITHOUT_PAGES)
class EntriesGoWhileSomeAreFree(WithoutPages):
    """Each new entry takes the place of all others."""

    def keep(self, ended: _Sequence) -> None:
        self.entries = [ended]


@fault("entries-are-never-evicted", "PAGE-4", _FULL_POOL, base=WITHOUT_PAGES)
class EntriesAreNeverEvicted(WithoutPages):
    """The cache outgrows its limit."""

    def keep(self, ended: _Sequence) -> None:
        self.entries.append(ended)
