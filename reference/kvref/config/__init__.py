"""pydantic models of `llm_args`."""

from kvref.config.models import BlockReuseConfig, KvCacheConfig, LlmArgs

__all__ = ["BlockReuseConfig", "KvCacheConfig", "LlmArgs"]
