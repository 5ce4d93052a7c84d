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
"""A batch is copied in pieces of at most this size, or of one page if a page is larger."""
MAX_BUFFERS = 16
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
"""The integer type of each size in bytes."""


@dataclass
class Buffer:
    """Device memory in which pages await their offload, while the model reuses their old place."""

    memory: torch.Tensor
    emptied: Event = None
    """The end of the last offload from this buffer. It must pass before the buffer is refilled."""


class Mover:
    """Runs batches of copies within and between tiers. Tier 0 is the device."""

    def __init__(self, memory: Sequence[Sequence[torch.Tensor]]) -> None:
        """`memory` has a tensor for each group and tier, with a row of bytes for each page."""
        self._words = [[_as_words(rows) for rows in tiers] for tiers in memory]
        """The same memory, viewed as the widest integers that divide a row."""
        self._filled = [[np.full(len(rows), None) for rows in tiers[1:]] for tiers in memory]
        """For each group, lower tier and row, the event of the offload that wrote it last."""

        pools = [tiers[0] for tiers in memory]
        self._device = pools[0].device
        device_bytes = sum(pool.nbytes for pool in pools)
        largest_page = max(pool.shape[1] for pool in pools)
        self._piece = max(min(PIECE_BYTES, device_bytes), largest_page)
        """The size in bytes of the largest piece, and of each buffer."""

        buffers = []
        has_lower_tier = len(memory[0]) > 1
        if has_lower_tier:
            # The buffers take about an eighth as much memory as the pools. There are at least two,
            # so that one can be filled while another is offloaded.
            count = min(max(2, device_bytes // 8 // self._piece), MAX_BUFFERS)
            for _ in range(count):
                one_row = on_device(1, self._piece, self._device)
                buffers.append(Buffer(one_row[0]))
        self._buffers = cycle(buffers)

    def run(self, batches: Iterable[Batch], streams: Streams) -> None:
        """Queue the batches after the model's last step, and before its next."""
        # The last step may still be writing the copies' sources, or reading their targets.
        streams.copies_wait_for_model()
        for batch in batches:
            for piece in self._pieces(batch):
                from_device = piece.source_tier == 0
                to_device = piece.target_tier == 0
                if from_device and to_device:
                    streams.copy(partial(self._duplicate, piece))
                elif from_device:
                    self._offload(piece, streams)
                elif to_device:
                    self._onboard(piece, streams)
                else:
                    self._spill(piece, streams)
        streams.model_waits_for_copies()

    def _pieces(self, batch: Batch) -> Iterator[Batch]:
        """Split a batch into pieces that each fit a buffer.

        A lower tier is reached with one transfer for each run of consecutive rows. So the copies
        are sorted by their rows in that tier, which makes the runs as long as they can be.
        """
        order = np.argsort(batch.sources if batch.source_tier else batch.targets)
        pool = self._words[batch.group][0]
        pages_per_piece = self._piece // pool[0].nbytes
        for start in range(0, len(order), pages_per_piece):
            chosen = order[start : start + pages_per_piece]
            yield batch._replace(sources=batch.sources[chosen], targets=batch.targets[chosen])

    def _duplicate(self, piece: Batch) -> None:
        """Copy pages within the device."""
        pool = self._words[piece.group][0]
        staged = pool.index_select(0, self._index(piece.sources))
        pool.index_copy_(0, self._index(piece.targets), staged)

    def _offload(self, piece: Batch, streams: Streams) -> None:
        """Copy pages from the device to a lower tier, by way of a buffer.

        The model waits only until they are in the buffer. The slow transfer runs beside its step.
        """
        pool, target = self._ends(piece)
        buffer = next(self._buffers)
        count = len(piece.sources)
        staged_bytes = buffer.memory[: count * pool[0].nbytes]
        staged = staged_bytes.view(pool.dtype).view(count, -1)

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
        filled = self._filled[piece.group][piece.target_tier - 1]
        filled[piece.targets] = buffer.emptied

    def _onboard(self, piece: Batch, streams: Streams) -> None:
        """Copy pages from a lower tier to the device, once the offloads that wrote them end."""
        source, pool = self._ends(piece)

        def fetch() -> None:
            staged = pool.new_empty(len(piece.sources), pool.shape[1])
            is_pinned = source.is_pinned()
            for listed, rows in runs(piece.sources):
                staged[listed].copy_(source[rows], non_blocking=is_pinned)
            pool.index_copy_(0, self._index(piece.targets), staged)

        filled = self._filled[piece.group][piece.source_tier - 1]
        for event in set(filled[piece.sources]):
            streams.copies_wait_for_offload(event)
        streams.copy(fetch)

    def _spill(self, piece: Batch, streams: Streams) -> None:
        """Copy pages between lower tiers on the host, once no stream can be using their rows."""
        source, target = self._ends(piece)
        streams.host_waits_for_copies()
        target[torch.from_numpy(piece.targets)] = source[torch.from_numpy(piece.sources)]

    def _ends(self, piece: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the memory of the piece's source tier, and that of its target tier."""
        tiers = self._words[piece.group]
        return tiers[piece.source_tier], tiers[piece.target_tier]

    def _index(self, rows: Pages) -> torch.Tensor:
        return upload(rows.astype(np.int64), self._device)


def _as_words(rows: torch.Tensor) -> torch.Tensor:
    """View rows of bytes as the widest integers that divide a row.

    A kernel that gathers or scatters moves one element in each thread, so wider ones are faster.
    """
    word_bytes = math.gcd(rows.shape[1], 8)
    return rows.view(_WORDS[word_bytes])
