"""kvref's one pool, described as TensorRT-LLM's `KvCacheLayout` describes a cache."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kvref.connectors import KvCacheLayout


class Buffer(NamedTuple):
    layer_id: int
    role: str
    expansion: int = 1


class Region:
    """The pool's only region, which covers all the bytes of each page."""

    def __init__(self, rows: torch.Tensor, buffers: list[Buffer]) -> None:
        self._rows = rows
        self.buffers = buffers
        self.base = rows.data_ptr()
        self.num_slots, self.size = rows.shape
        self.stride = rows.stride(0)

    def address_of(self, slot: int) -> int:
        return self.slot_tensor(slot).data_ptr()

    def as_tensor(self, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        return self._rows.view(dtype)

    def slot_tensor(self, slot_id: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        if not 0 <= slot_id < self.num_slots:
            raise IndexError(f"page slot {slot_id} is not in [0, {self.num_slots})")
        return self.as_tensor(dtype)[slot_id]


@dataclass(frozen=True)
class LayerGroup:
    layer_ids: tuple[int, ...]
    regions: list[Region]
    bytes_per_page: int
    layer_group_id: int = 0
    window_size: int | None = None


class Layout:
    def __init__(self, layout: KvCacheLayout) -> None:
        assert layout.storage
        (group,) = layout.groups
        rows = layout.storage.rows(0)
        buffers = [Buffer(layer, role) for layer in group.layers for role in ("key", "value")]
        self.tokens_per_block = group.tokens_per_block
        self.dtype = layout.storage.kv(0).dtype
        self.groups = [LayerGroup(group.layers, [Region(rows, buffers)], rows.shape[1])]

    def group(self, layer_group_id: int) -> LayerGroup:
        return dict(enumerate(self.groups))[layer_group_id]

    def group_of_layer(self, layer_id: int) -> LayerGroup:
        return dict.fromkeys(self.groups[0].layer_ids, self.groups[0])[layer_id]

    def as_single_pool_tensor(self) -> Any:
        """Return the pool as a tensor whose axes are page, layer, key or value, and the rest."""
        (group,) = self.groups
        pages = group.regions[0].as_tensor(self.dtype)
        return torch.unflatten(pages, 1, (len(group.layer_ids), 2, -1))
