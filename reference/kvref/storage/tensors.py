"""Paged tensors."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from kvref.errors import InvalidSetupError
from kvref.group import Group
from kvref.layers import Layer
from kvref.pages import Copy

DTYPES = {
    "auto": torch.float16,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "fp8": torch.float8_e4m3fn,
}


def pick_device(name: str | None) -> torch.device:
    """The device of this name; by default CUDA where there is one, and the CPU otherwise."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InvalidSetupError(f"unknown device {name!r}: use 'cpu', 'cuda' or 'cuda:N'")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InvalidSetupError(
            f"device {name!r} was asked for, but torch {torch.__version__} "
            f"finds {torch.cuda.device_count()} CUDA devices"
        )
    return device


def free_gpu_bytes(device: torch.device) -> int | None:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None


def _zeros(rows: int, row_bytes: int, device: torch.device) -> torch.Tensor:
    # On the CPU, NumPy is used for moving bytes: torch wakes its thread pool for the smallest job.
    if device.type == "cpu":
        return torch.from_numpy(np.zeros((rows, row_bytes), np.uint8))
    return torch.zeros(rows, row_bytes, dtype=torch.uint8, device=device)


class Storage:
    """A group's memory is one row of bytes per frame, so one copy moves a page of every layer."""

    def __init__(
        self, groups: Sequence[Group], layers: Sequence[Layer], dtype: str, device: torch.device
    ) -> None:
        self.device = device
        self._memory: list[torch.Tensor] = []
        self._views: dict[int, torch.Tensor] = {}
        for group in groups:
            widths = [layers[i].elements_per_slot * group.slots_per_page for i in group.layers]
            row_bytes = sum(widths) * DTYPES[dtype].itemsize
            memory = _zeros(group.pool.size, row_bytes, device)
            self._memory.append(memory)
            parts = torch.split(memory.view(DTYPES[dtype]), widths, dim=1)
            for index, part in zip(group.layers, parts, strict=True):
                layer = layers[index]
                shape = (layer.planes, group.slots_per_page, layer.heads, layer.head_dim)
                self._views[index] = part.unflatten(1, shape)

    def kv(self, layer: int) -> torch.Tensor:
        """The layer's pages, as `[page, plane, slot, head, head_dim]`."""
        return self._views[layer]

    def run(self, copies: Iterable[Copy]) -> None:
        for group, sources, targets in copies:
            memory = self._memory[group]
            rows: Any = memory if memory.is_cuda else memory.numpy()
            rows[targets] = rows[sources]
