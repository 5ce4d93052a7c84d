"""A small, complete KV-cache manager: the worked example of the kvconform spec."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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
    from kvref.fast_path import KVCacheManager, StepArrays
    from kvref.keys import Media, ReuseScope
    from kvref.layers import (
        Compressed,
        FullAttention,
        Layer,
        Recurrent,
        SlidingWindow,
        UncachedWindow,
    )
    from kvref.manager import PlainManager
    from kvref.notices import Notice
    from kvref.pages import Copy, Usage
    from kvref.retention import RetentionRange
    from kvref.stats import Stats
    from kvref.step import SlotCopy, Step

__all__ = [
    "CommittedBlockRecord",
    "Compressed",
    "ConnectorError",
    "Copy",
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
    "PlainManager",
    "Recurrent",
    "Removed",
    "RequestTooLongError",
    "RetentionRange",
    "ReuseScope",
    "SlidingWindow",
    "SlotCopy",
    "Stats",
    "Step",
    "StepArrays",
    "Stored",
    "UncachedWindow",
    "UnknownRequestError",
    "Usage",
]

# Between them these import every public name.
_MODULES = ("config", "errors", "keys", "layers", "manager", "fast_path")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Names load on first use, so that checking a config file does not wait for NumPy."""
        if name in __all__:
            for module in _MODULES:
                names = vars(import_module(f"kvref.{module}"))
                if name in names:
                    globals()[name] = names[name]
                    return names[name]
        raise AttributeError(f"module 'kvref' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
