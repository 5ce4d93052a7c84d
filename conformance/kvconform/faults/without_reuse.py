"""Two small valid managers that share nothing between requests, and no code with kvref."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from kvconform import protocol
from kvconform.protocol import Layer


@dataclass
class _Live:
    length: int
    tables: list[dict[int, int]]
    """By group, the page of each block that has one."""
    position: int = 0


class WithoutReuse:
    """Pages windows, keeps each state in one page that is updated in place, and has one pool."""

    def __init__(self, setup: protocol.Setup) -> None:
        self._block = setup.tokens_per_block
        kinds = [replace(layer, keys_only=False) for layer in setup.layers]
        self._kinds = list(dict.fromkeys(kinds))
        self._groups = [
            protocol.Group([i for i, k in enumerate(kinds) if k == kind], ring=self._is_ring(kind))
            for kind in self._kinds
        ]
        self._pages = setup.blocks * len(self._kinds)
        self._free = list(range(self._pages))
        self._live: dict[str, _Live] = {}

    def layout(self) -> protocol.Layout:
        return protocol.Layout(self._block, [protocol.Pool(self._pages, self._block)], self._groups)

    def admit(self, request: protocol.Request) -> int:
        self._live[request.id] = _Live(len(request.tokens), [{} for _ in self._kinds])
        return 0

    def append(self, sampled: Mapping[str, int]) -> None:
        for name in sampled:
            self._live[name].length += 1

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        granted = {}
        for name, count in wanted.items():
            live = self._live[name]
            span = range(live.position, min(live.position + count, live.length))
            missing = [
                (table, block)
                for kind, table in zip(self._kinds, live.tables, strict=True)
                for block in {self._place(kind, p) // self._block for p in span} - table.keys()
            ]
            if span and len(missing) <= len(self._free):
                for table, block in missing:
                    table[block] = self._free.pop()
                granted[name] = span
        return protocol.Reservation(granted)

    def slots(self, request: str, group: int, start: int, stop: int) -> list[int]:
        table, kind, size = self._live[request].tables[group], self._kinds[group], self._block
        places = (self._place(kind, position) for position in range(start, stop))
        return [table[place // size] * size + place % size for place in places]

    def computed(self, granted: Mapping[str, range]) -> None:
        for name, span in granted.items():
            live = self._live[name]
            live.position = span.stop
            for kind, table in zip(self._kinds, live.tables, strict=True):
                if kind.kind == "window" and not self._is_ring(kind):
                    first = -(-kind.sinks // self._block)
                    stale = range(first, (span.stop + 1 - kind.window) // self._block)
                    self._free += [table.pop(block) for block in list(table) if block in stale]

    def release(self, request: str, reason: protocol.Reason) -> None:
        for table in self._live.pop(request).tables:
            self._free += table.values()

    def usage(self) -> list[protocol.Usage]:
        return [protocol.Usage(self._pages - len(self._free), 0, len(self._free))]

    def close(self) -> None:
        self._live.clear()

    def _is_ring(self, kind: Layer) -> bool:
        return False

    def _place(self, kind: Layer, position: int) -> int:
        """Where a position lies in its request's table, counted in slots."""
        if kind.kind == "recurrent":
            return 0
        if self._is_ring(kind) and position >= kind.sinks:
            return kind.sinks + (position - kind.sinks) % (kind.window - 1)
        return position


class WithRings(WithoutReuse):
    """Keeps each window in the smallest ring: a token overwrites the oldest that it has read."""

    def _is_ring(self, kind: Layer) -> bool:
        return kind.kind == "window"
