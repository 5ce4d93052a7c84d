"""SGLang's HiCache as the subject: its host pool and storage back end, under real KV tensors."""

import atexit
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.mem_cache.pool_host import _kvcacheio, common, mha
from sglang.srt.mem_cache.utils import get_hash_str

from kvconform import protocol
from kvconform.adapters.connectors import ConnectorOptions
from kvconform.adapters.sglang.driver import Driver

CPU_WARNING = "In HiCache, these are replaced for the CPU: `transfer_kv_direct`, and pinning."


def _transfer_kv_direct(
    src_layers: Sequence[torch.Tensor],
    dst_layers: Sequence[torch.Tensor],
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    page_size: int,
) -> None:
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


_kvcacheio.missing_ops.pop("transfer_kv_direct", None)
mha.transfer_kv_direct = _transfer_kv_direct
common._cuda_host_register = lambda buffer, granularity: None
# SGLang compiles its hash function at the first use on a machine, which would outlast a case's
# wait for a transfer.
get_hash_str([0])


class HiCache(Driver):
    """What either driver gains with HiCache: tensors, and transfers."""

    def __init__(self, setup: protocol.Setup, core: str) -> None:
        super().__init__(setup, core)
        self._options = ConnectorOptions.take(setup.options)[0]
        pool = self.cache.token_to_kv_pool_allocator.get_kvcache()
        planes = zip(pool.k_buffer, pool.v_buffer, strict=True)
        self._words = [[rows.view(torch.int16).numpy() for rows in layer] for layer in planes]
        if setup.store:
            atexit.unregister(self.cache.shutdown)
            self.cache.cache_controller.storage_host_pool.pin_memory = False
            self.cache.load_back_threshold = 1  # Few cases would reach the default of 10 tokens.

    def layout(self) -> protocol.Layout:
        return self._options.describe(super().layout())

    def store_entries(self) -> Path | protocol.Entries:
        return self._options.place_of_entries(self.setup)

    def write(
        self, layer: int, plane: int, slots: NDArray[np.int64], bits: NDArray[np.uint64]
    ) -> None:
        self._words[layer][plane][slots] = bits.view(np.int16).reshape(len(slots), -1, 1)

    def read(self, layer: int, plane: int, slots: NDArray[np.int64]) -> NDArray[np.uint64]:
        return np.ascontiguousarray(self._words[layer][plane][slots, :, -1]).view(np.uint64)[:, 0]

    def close(self) -> None:
        super().close()
        self.cache.shutdown()
