"""The K/V tensors and the copies between their pages. No other part of kvref imports torch."""

from kvref.storage.devices import free_gpu_bytes, pick_device
from kvref.storage.streams import Streams
from kvref.storage.tensors import Storage

__all__ = ["Storage", "Streams", "free_gpu_bytes", "pick_device"]
