"""pydantic models of `llm_args`. Imports neither torch nor NumPy."""

from kvref.config.cache import BlockReuseConfig, KvCacheConfig, KvEventsConfig, MambaStateConfig
from kvref.config.checking import parse, problems
from kvref.config.connector import KvCacheConnectorConfig, MooncakeStoreConfig
from kvref.config.models import UPSTREAM_VERSION, CpConfig, LlmArgs
from kvref.config.problem import ConfigWarning, Problem
from kvref.config.renames import RENAMES, Rename

__all__ = [
    "RENAMES",
    "UPSTREAM_VERSION",
    "BlockReuseConfig",
    "ConfigWarning",
    "CpConfig",
    "KvCacheConfig",
    "KvCacheConnectorConfig",
    "KvEventsConfig",
    "LlmArgs",
    "MambaStateConfig",
    "MooncakeStoreConfig",
    "Problem",
    "Rename",
    "parse",
    "problems",
]
