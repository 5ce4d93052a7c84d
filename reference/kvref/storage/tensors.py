"""Paged tensors in every tier."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kvref.arguments import integer_below
from kvref.config import KvCacheConfig
from kvref.errors import InvalidSetupError
from kvref.group import Group
from kvref.layers import Layer
from kvref.pages import Copy
from kvref.sizing import lower_tiers
from kvref.storage import memory
from kvref.storage.batching import batches
from kvref.storage.moves import Mover
from kvref.storage.streams import Streams, streams_for

DTYPES = {
    "auto": torch.float16,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "fp8": torch.float8_e4m3fn,
}


class Storage:
    """Owns the K/V memory: a tensor for each group and tier, with a row of bytes for each page.

    A row holds all the group's layers side by side, so one copy moves the page for all of them.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        layers: Sequence[Layer],
        config: KvCacheConfig,
        device: torch.device,
        kv_layout: str = "NHD",
    ) -> None:
        if kv_layout not in ("NHD", "HND"):
            raise InvalidSetupError(f"unknown kv_layout {kv_layout!r}: use 'NHD' or 'HND'")
        self.device = device
        self.kv_layout = kv_layout
        self.streams: Streams = streams_for(device)
        self._groups = groups
        self._memory: list[list[torch.Tensor]] = []
        """The rows of bytes of each group and tier."""
        self._views: dict[int, list[torch.Tensor]] = {}
        """For each layer and tier, the view of `_memory` that `kv` returns."""
        dtype = DTYPES[config.dtype]
        tier_names = ["device", *lower_tiers(config)]
        for group in groups:
            elements_by_layer = [
                layers[index].elements_per_slot * group.slots_per_page for index in group.layers
            ]
            tiers = []
            for name, tier in zip(tier_names, group.pool.tiers, strict=True):
                tiers.append(self._allocate(name, len(tier.physical), group.page_bytes, config))
            self._memory.append(tiers)

            for rows in tiers:
                blocks = rows.view(dtype).view(len(rows) * group.kernel_blocks, -1)
                widths = [elements // group.kernel_blocks for elements in elements_by_layer]
                parts = torch.split(blocks, widths, dim=1)
                for index, part in zip(group.layers, parts, strict=True):
                    views = self._views.setdefault(index, [])
                    views.append(self._view(part, layers[index], group))
        self._mover = Mover(self._memory)

    def kv(self, layer: int, tier: int = 0) -> torch.Tensor:
        """Return the layer's pages, as `[page, plane, slot, head, head_dim]` whatever the layout.

        For a layer with a `tokens_per_block` of its own, the first axis counts those blocks.
        Before reading a tier below the device, call `streams.host_waits_for_copies()`.
        """
        views = self._views[integer_below("a layer", layer, len(self._views))]
        return views[integer_below("a tier", tier, len(views))]

    def rows(self, group: int) -> torch.Tensor:
        """Return the group's device pages, as a row of bytes for each."""
        return self._memory[group][0]

    def read_page(self, group: int, physical: int) -> bytes:
        """Return the bytes of a device page. This blocks until the model's stream has caught up."""
        return self.rows(group)[physical].cpu().numpy().tobytes()

    def write_page(self, group: int, physical: int, content: bytearray) -> None:
        self.rows(group)[physical].copy_(torch.frombuffer(content, dtype=torch.uint8))

    def copy_slots(self, layer: int, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy slots of one layer on the model's stream, reading all before any is written."""
        kv = self.kv(layer)
        slots_per_page = kv.shape[2]
        slots = self.upload(np.array([sources, targets], np.int64))
        source_pages, target_pages = slots // slots_per_page
        source_offsets, target_offsets = slots % slots_per_page
        kv[target_pages, :, target_offsets] = kv[source_pages, :, source_offsets]

    def upload(self, values: NDArray[np.integer]) -> torch.Tensor:
        """Return these numbers as a device tensor, without blocking."""
        return memory.upload(values, self.device)

    def run(self, copies: Sequence[Copy]) -> None:
        """Queue the copies between the model's last step and its next."""
        if copies:
            self._mover.run(batches(copies, self._groups), self.streams)

    def _view(self, part: torch.Tensor, layer: Layer, group: Group) -> torch.Tensor:
        """View one layer's part of a tier's rows as `[page, plane, slot, head, head_dim]`."""
        slots = group.slots_per_page // group.kernel_blocks
        if self.kv_layout == "NHD":
            shape = (layer.planes, slots, layer.heads, layer.head_dim)
            return torch.unflatten(part, 1, shape)
        shape = (layer.planes, layer.heads, slots, layer.head_dim)
        return torch.unflatten(part, 1, shape).transpose(2, 3)

    def _allocate(self, tier: str, rows: int, width: int, config: KvCacheConfig) -> torch.Tensor:
        if tier == "disk":
            return memory.on_disk(rows, width, config.disk_cache_path)
        if tier == "host":
            return memory.on_host(rows, width, self.device)
        return memory.on_device(rows, width, self.device)
