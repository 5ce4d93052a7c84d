"""Chooses the device for the tensors, and measures its free memory."""

import torch

from kvref.errors import InvalidSetupError


def pick_device(name: str | None) -> torch.device:
    """Return the device of this name; by default CUDA where there is one, and the CPU otherwise."""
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
    if device.type == "cuda" and device.index is None:
        # A bare "cuda" would mean another device in each thread.
        return torch.device("cuda", torch.cuda.current_device())
    return device


def free_gpu_bytes(device: torch.device) -> int | None:
    """Return how much memory a GPU has free, or `None` for the CPU."""
    if device.type != "cuda":
        return None
    # CUDA counts what torch has cached as taken, such as the pool of an earlier manager.
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return free_bytes
