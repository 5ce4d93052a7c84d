"""Allocates the memory of each tier, as a tensor with a row of `width` bytes for each page."""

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
    """Return host memory, which is pinned if the device is a GPU.

    It is pinned here and not by torch, which would round the size up to a power of two, and would
    never give the memory back.
    """
    if device.type == "cpu":
        return on_device(rows, width, device)
    mapping = mmap.mmap(-1, rows * width, access=mmap.ACCESS_COPY)
    memory: NDArray[np.uint8] = np.ndarray((rows, width), np.uint8, mapping)
    address = memory.ctypes.data
    with torch.cuda.device(device):
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        error = int(runtime.cudaHostRegister(address, memory.nbytes, 0))
        if error:
            raise InvalidSetupError(
                f"kv_cache_config.host_cache_size: {memory.nbytes} bytes cannot be pinned "
                f"({torch.cuda.CudaError(error)})"
            )
    finalizer = weakref.finalize(memory, _unpin, address, device)
    finalizer.atexit = False  # A process that exits gives up its pinned memory anyway.
    return torch.from_numpy(memory)


def on_disk(rows: int, width: int, folder: str | None) -> torch.Tensor:
    """Return memory that is mapped from a file in `folder`.

    The file has no name, so that nothing is left behind and no other manager can read it.
    """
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
    """Return these numbers as a device tensor. They go through pinned memory, so nothing blocks."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    if device.type != "cuda":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def _unpin(address: int, device: torch.device) -> None:
    torch.cuda.synchronize(device)  # An offload may still be under way.
    torch.cuda.cudart().cudaHostUnregister(address)  # type: ignore[no-untyped-call]
