"""pydantic models of `llm_args`. Imports neither torch nor NumPy."""

from kvref.config.cache import (
    BlockReuseConfig,
    KvCacheConfig,
    KvEventsConfig,
    KvPoolRebalanceConfig,
    MambaStateConfig,
)
from kvref.config.checking import parse, problems
from kvref.config.connector import KvCacheConnectorConfig, MooncakeStoreConfig
from kvref.config.models import UPSTREAM_VERSION, CpConfig, LlmArgs
from kvref.config.problem import ConfigWarning, Problem

__all__ = [
    "UPSTREAM_VERSION",
    "BlockReuseConfig",
    "ConfigWarning",
    "CpConfig",
    "KvCacheConfig",
    "KvCacheConnectorConfig",
    "KvEventsConfig",
    "KvPoolRebalanceConfig",
    "LlmArgs",
    "MambaStateConfig",
    "MooncakeStoreConfig",
    "Problem",
    "parse",
    "problems",
]
