"""Paged tensors in every tier, and the copies between them."""

import os
from collections.abc import Sequence
from functools import partial
from tempfile import TemporaryFile

import numpy as np
import torch
from numpy.typing import NDArray

from kvref.config import KvCacheConfig
from kvref.errors import InvalidSetupError
from kvref.group import Group
from kvref.layers import Layer
from kvref.pages import Copy, Pages
from kvref.sizing import lower_tiers
from kvref.storage.batching import Batch, batches, runs
from kvref.storage.streams import Streams, streams_for

DTYPES = {
    "auto": torch.float16,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "fp8": torch.float8_e4m3fn,
}
STAGING_BYTES = 64 * 2**20
"""Pages are gathered on the device in pieces of at most this size, or of one page."""


class Storage:
    """A tier has one row of bytes per physical block, so one copy moves a page of every layer."""

    def __init__(
        self,
        groups: Sequence[Group],
        layers: Sequence[Layer],
        config: KvCacheConfig,
        device: torch.device,
    ) -> None:
        self.device = device
        self.streams: Streams = streams_for(device)
        self._groups = groups
        self._tier_names = ["device", *lower_tiers(config)]
        self._memory: list[list[torch.Tensor]] = []
        self._views: dict[int, torch.Tensor] = {}
        dtype = DTYPES[config.dtype]
        for group in groups:
            widths = [layers[i].elements_per_slot * group.slots_per_page for i in group.layers]
            tiers = [
                self._allocate(name, len(tier.physical), sum(widths) * dtype.itemsize, config)
                for name, tier in zip(self._tier_names, group.pool.tiers, strict=True)
            ]
            self._memory.append(tiers)
            parts = torch.split(tiers[0].view(dtype), widths, dim=1)
            for index, part in zip(group.layers, parts, strict=True):
                layer = layers[index]
                shape = (layer.planes, group.slots_per_page, layer.heads, layer.head_dim)
                self._views[index] = torch.unflatten(part, 1, shape)

    def kv(self, layer: int) -> torch.Tensor:
        """The layer's device pages, as `[page, plane, slot, head, head_dim]`."""
        return self._views[layer]

    def rows(self, group: int) -> torch.Tensor:
        """The group's device pages, as a row of bytes for each."""
        return self._memory[group][0]

    def read_page(self, group: int, physical: int) -> bytes:
        """Blocks until the model's stream has caught up."""
        return self.rows(group)[physical].cpu().numpy().tobytes()

    def write_page(self, group: int, physical: int, content: bytearray) -> None:
        self.rows(group)[physical].copy_(torch.frombuffer(content, dtype=torch.uint8))

    def upload(self, values: NDArray[np.integer]) -> torch.Tensor:
        """A device tensor of these numbers. It passes through pinned memory, so nothing blocks."""
        tensor = torch.from_numpy(np.ascontiguousarray(values))
        on_gpu = self.device.type == "cuda"
        return tensor.pin_memory().to(self.device, non_blocking=True) if on_gpu else tensor

    def run(self, copies: Sequence[Copy]) -> None:
        """Queue the copies between the model's last step and its next."""
        if not copies:
            return
        # The last step may still be writing their sources, or reading what they overwrite.
        self.streams.copies_wait_for_model()
        for batch in batches(copies, self._groups):
            if batch.source_tier and batch.target_tier:
                # The host itself copies between lower tiers, from blocks that a queued copy may
                # still be filling.
                self.streams.host_waits_for_copies()
                self._copy(batch)
            else:
                self.streams.copy(partial(self._copy, batch))
        self.streams.model_waits_for_copies()

    def _copy(self, batch: Batch) -> None:
        tiers = self._memory[batch.group]
        source, target = tiers[batch.source_tier], tiers[batch.target_tier]
        # Off the device there is no gather, so order by those rows and move them in runs.
        order = np.argsort(batch.sources if batch.source_tier else batch.targets)
        piece = max(1, STAGING_BYTES // source.shape[1])
        for start in range(0, len(order), piece):
            chosen = order[start : start + piece]
            staged = self._gather(source, batch.sources[chosen], batch)
            if batch.target_tier:
                for listed, rows in runs(batch.targets[chosen]):
                    target[rows].copy_(staged[listed], non_blocking=target.is_pinned())
            else:
                target.index_copy_(0, self.upload(batch.targets[chosen].astype(np.int64)), staged)

    def _gather(self, source: torch.Tensor, wanted: Pages, batch: Batch) -> torch.Tensor:
        if not batch.source_tier:
            return source.index_select(0, self.upload(wanted))
        place = source.device if batch.target_tier else self.device
        staged = torch.empty(len(wanted), source.shape[1], dtype=torch.uint8, device=place)
        for listed, rows in runs(wanted):
            staged[listed].copy_(source[rows], non_blocking=source.is_pinned())
        return staged

    def _allocate(self, tier: str, rows: int, width: int, config: KvCacheConfig) -> torch.Tensor:
        if tier == "disk":
            return torch.from_numpy(_map_file(config.disk_cache_path, rows, width))
        if self.device.type == "cpu":
            # NumPy's zeros cost nothing until they are touched.
            return torch.from_numpy(np.zeros((rows, width), np.uint8))
        if tier == "host":
            return torch.empty(rows, width, dtype=torch.uint8, pin_memory=True)
        return torch.zeros(rows, width, dtype=torch.uint8, device=self.device)


def _map_file(folder: str | None, rows: int, width: int) -> NDArray[np.uint8]:
    """A file with no name, so that nothing is left behind and no other manager can read it."""
    if folder is None:
        raise InvalidSetupError("kv_cache_config.disk_cache_size needs disk_cache_path")
    try:
        with TemporaryFile(dir=folder) as file:
            # A sparse file would turn a full disk into SIGBUS in the middle of a step.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, rows * width)
            return np.memmap(file, np.uint8, "w+", shape=(rows, width))
    except OSError as error:
        raise InvalidSetupError(
            f"kv_cache_config.disk_cache_path: no file of {rows * width} bytes can be made "
            f"in {folder!r}: {error.strerror}"
        ) from None
