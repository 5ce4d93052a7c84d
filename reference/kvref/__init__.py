"""A small, complete KV-cache manager: the worked example of the kvconform spec."""

from kvref.config import LlmArgs
from kvref.conversations import CommittedBlockRecord
from kvref.errors import (
    ConnectorError,
    DuplicateRequestError,
    InvalidRequestError,
    InvalidSetupError,
    KVCacheError,
    RequestTooLongError,
    UnknownRequestError,
)
from kvref.events import Removed, Stored
from kvref.keys import Media, ReuseScope
from kvref.layers import Compressed, FullAttention, Layer, Recurrent, SlidingWindow
from kvref.manager import KVCacheManager, Step
from kvref.notices import Notice
from kvref.stats import Stats

__all__ = [
    "CommittedBlockRecord",
    "Compressed",
    "ConnectorError",
    "DuplicateRequestError",
    "FullAttention",
    "InvalidRequestError",
    "InvalidSetupError",
    "KVCacheError",
    "KVCacheManager",
    "Layer",
    "LlmArgs",
    "Media",
    "Notice",
    "Recurrent",
    "Removed",
    "RequestTooLongError",
    "ReuseScope",
    "SlidingWindow",
    "Stats",
    "Step",
    "Stored",
    "UnknownRequestError",
]
