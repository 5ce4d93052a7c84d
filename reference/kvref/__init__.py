"""A small, complete KV-cache manager: the worked example of the kvconform spec."""

from kvref.config import LlmArgs
from kvref.errors import (
    DuplicateRequestError,
    InvalidRequestError,
    InvalidSetupError,
    KVCacheError,
    RequestTooLongError,
    UnknownRequestError,
)
from kvref.keys import Media, ReuseScope
from kvref.layers import FullAttention, Layer
from kvref.manager import KVCacheManager, Step

__all__ = [
    "DuplicateRequestError",
    "FullAttention",
    "InvalidRequestError",
    "InvalidSetupError",
    "KVCacheError",
    "KVCacheManager",
    "Layer",
    "LlmArgs",
    "Media",
    "RequestTooLongError",
    "ReuseScope",
    "Step",
    "UnknownRequestError",
]
