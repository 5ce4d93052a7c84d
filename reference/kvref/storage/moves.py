"""Carries out copies of pages, so that the model waits only for those that it depends on."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import numpy as np
import torch

from kvref.pages import Pages
from kvref.storage.batching import Batch, runs
from kvref.storage.memory import on_device, upload
from kvref.storage.streams import Event, Streams

PIECE_BYTES = 64 * 2**20
"""Pages pass through the device in pieces of at most this size, or of one page."""
MAX_BUFFERS = 16
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


@dataclass
class Buffer:
    """Holds gathered pages until they are offloaded, so that the model can overwrite them."""

    memory: torch.Tensor
    emptied: Event = None


class Mover:
    def __init__(self, memory: Sequence[Sequence[torch.Tensor]]) -> None:
        """`memory` has the rows of bytes of each group and tier."""
        # A kernel that gathers or scatters moves one element in each thread.
        self._words = [
            [rows.view(_WORDS[math.gcd(rows.shape[1], 8)]) for rows in tiers] for tiers in memory
        ]
        self._filled = [[np.full(len(rows), None) for rows in tiers[1:]] for tiers in memory]
        """For each row of a lower tier, the event of the offload that wrote it last."""
        pools = [tiers[0] for tiers in memory]
        total, self._device = sum(pool.nbytes for pool in pools), pools[0].device
        self._piece = max(min(PIECE_BYTES, total), *(pool.shape[1] for pool in pools))
        count = min(max(2, total // 8 // self._piece), MAX_BUFFERS) if memory[0][1:] else 0
        self._buffers = cycle(
            [Buffer(on_device(1, self._piece, self._device)[0]) for _ in range(count)]
        )

    def run(self, batches: Iterable[Batch], streams: Streams) -> None:
        # The last step may still be writing their sources, or reading what they overwrite.
        streams.copies_wait_for_model()
        for batch in batches:
            for piece in self._pieces(batch):
                if piece.source_tier and piece.target_tier:
                    self._spill(piece, streams)
                elif piece.target_tier:
                    self._offload(piece, streams)
                elif piece.source_tier:
                    self._onboard(piece, streams)
                else:
                    streams.copy(partial(self._duplicate, piece))
        streams.model_waits_for_copies()

    def _pieces(self, batch: Batch) -> Iterator[Batch]:
        """Off the device there is no gather, so they are in the order of the rows there."""
        order = np.argsort(batch.sources if batch.source_tier else batch.targets)
        size = self._piece // self._words[batch.group][0][0].nbytes
        for start in range(0, len(order), size):
            chosen = order[start : start + size]
            yield batch._replace(sources=batch.sources[chosen], targets=batch.targets[chosen])

    def _duplicate(self, piece: Batch) -> None:
        pool = self._words[piece.group][0]
        staged = pool.index_select(0, self._index(piece.sources))
        pool.index_copy_(0, self._index(piece.targets), staged)

    def _offload(self, piece: Batch, streams: Streams) -> None:
        pool, target = self._ends(piece)
        buffer, count = next(self._buffers), len(piece.sources)
        staged = buffer.memory[: count * pool[0].nbytes].view(pool.dtype).view(count, -1)

        def gather() -> None:
            torch.index_select(pool, 0, self._index(piece.sources), out=staged)

        def carry() -> None:
            is_pinned = target.is_pinned()
            for listed, rows in runs(piece.targets):
                target[rows].copy_(staged[listed], non_blocking=is_pinned)

        streams.copies_wait_for_offload(buffer.emptied)
        streams.copy(gather)
        streams.offloads_wait_for_copies()
        buffer.emptied = streams.offload(carry)
        self._filled[piece.group][piece.target_tier - 1][piece.targets] = buffer.emptied

    def _onboard(self, piece: Batch, streams: Streams) -> None:
        source, pool = self._ends(piece)

        def fetch() -> None:
            staged = pool.new_empty(len(piece.sources), pool.shape[1])
            is_pinned = source.is_pinned()
            for listed, rows in runs(piece.sources):
                staged[listed].copy_(source[rows], non_blocking=is_pinned)
            pool.index_copy_(0, self._index(piece.targets), staged)

        for event in set(self._filled[piece.group][piece.source_tier - 1][piece.sources]):
            streams.copies_wait_for_offload(event)
        streams.copy(fetch)

    def _spill(self, piece: Batch, streams: Streams) -> None:
        """The host itself copies between lower tiers, whose rows a stream may still be using."""
        source, target = self._ends(piece)
        streams.host_waits_for_copies()
        target[torch.from_numpy(piece.targets)] = source[torch.from_numpy(piece.sources)]

    def _ends(self, piece: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        tiers = self._words[piece.group]
        return tiers[piece.source_tier], tiers[piece.target_tier]

    def _index(self, rows: Pages) -> torch.Tensor:
        return upload(rows.astype(np.int64), self._device)
