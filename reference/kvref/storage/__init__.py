"""The K/V tensors and the copies between their pages. No other part of kvref imports torch."""

from kvref.storage.tensors import Storage, free_gpu_bytes, pick_device

__all__ = ["Storage", "free_gpu_bytes", "pick_device"]
