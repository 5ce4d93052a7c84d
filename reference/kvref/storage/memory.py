"""The memory of each tier, as rows of bytes."""

import mmap
import os
import weakref
from tempfile import TemporaryFile

import numpy as np
import torch
from numpy.typing import NDArray

from kvref.errors import InvalidSetupError


def on_device(rows: int, width: int, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        # NumPy's zeros cost nothing until they are touched.
        return torch.from_numpy(np.zeros((rows, width), np.uint8))
    return torch.zeros(rows, width, dtype=torch.uint8, device=device)


def on_host(rows: int, width: int, device: torch.device) -> torch.Tensor:
    """Pinned for a GPU. torch's own pinning would round up to a power of two, and never let go."""
    if device.type == "cpu":
        return on_device(rows, width, device)
    mapping = mmap.mmap(-1, rows * width, access=mmap.ACCESS_COPY)
    memory: NDArray[np.uint8] = np.ndarray((rows, width), np.uint8, mapping)
    address = memory.ctypes.data
    with torch.cuda.device(device):
        if error := int(torch.cuda.cudart().cudaHostRegister(address, memory.nbytes, 0)):  # type: ignore[no-untyped-call]
            raise InvalidSetupError(
                f"kv_cache_config.host_cache_size: {memory.nbytes} bytes cannot be pinned "
                f"({torch.cuda.CudaError(error)})"
            )
    weakref.finalize(memory, _unpin, address, device).atexit = False
    return torch.from_numpy(memory)


def on_disk(rows: int, width: int, folder: str | None) -> torch.Tensor:
    """A file with no name, so that nothing is left behind and no other manager can read it."""
    if folder is None:
        raise InvalidSetupError("kv_cache_config.disk_cache_size needs disk_cache_path")
    try:
        with TemporaryFile(dir=folder) as file:
            # A sparse file would turn a full disk into SIGBUS in the middle of a step.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, rows * width)
            return torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=(rows, width)))
    except OSError as error:
        raise InvalidSetupError(
            f"kv_cache_config.disk_cache_path: no file of {rows * width} bytes can be made "
            f"in {folder!r}: {error.strerror}"
        ) from None


def upload(values: NDArray[np.integer], device: torch.device) -> torch.Tensor:
    """A device tensor of these numbers. It passes through pinned memory, so nothing blocks."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _unpin(address: int, device: torch.device) -> None:
    torch.cuda.synchronize(device)  # An offload may still be under way.
    torch.cuda.cudart().cudaHostUnregister(address)  # type: ignore[no-untyped-call]
