"""The top level of `llm_args`, under TensorRT-LLM's names and with its defaults."""

from typing import Annotated

from pydantic import AfterValidator, ConfigDict, PositiveInt

from kvref.config import rules
from kvref.config.cache import KvCacheConfig
from kvref.config.connector import KvCacheConnectorConfig
from kvref.config.rules import DEFAULT_BATCH_SIZE, DEFAULT_STEP_TOKENS
from kvref.config.section import Section, setting

UPSTREAM_VERSION = "TensorRT-LLM 1.4.0rc6"
"""The release whose `kv_cache_config` the models follow."""


class CpConfig(Section):
    """Context parallelism. Only the keys that bear on the cache are judged."""

    model_config = ConfigDict(extra="ignore")
    location = ("cp_config",)

    cp_type: Annotated[str, AfterValidator(str.upper)] = setting(
        "The kind of context parallelism.", default="ULYSSES"
    )
    tokens_per_block: int | None = setting(
        "Under HELIX, the same as the cache's block size.", default=None
    )


class LlmArgs(Section):
    """The arguments of a server that bear on its KV cache."""

    rules = rules.TOP_LEVEL

    kv_cache_config: KvCacheConfig = setting(
        "The size, tiers and reuse of the KV cache.", default_factory=KvCacheConfig
    )
    kv_connector_config: KvCacheConnectorConfig | None = setting(
        "A KV store outside the manager.", default=None, status="prototype"
    )
    cp_config: CpConfig | None = setting("Context parallelism.", default=None, status="prototype")
    enable_chunked_prefill: bool = setting("Let a prompt take several steps.", default=False)
    max_num_tokens: PositiveInt | None = setting(
        "The most tokens in a step.", default=DEFAULT_STEP_TOKENS, added_bounds=True
    )
    max_batch_size: PositiveInt | None = setting(
        "The most requests in a step.", default=DEFAULT_BATCH_SIZE, added_bounds=True
    )
    max_seq_len: PositiveInt | None = setting(
        "The most tokens in a request, output included.", default=None, added_bounds=True
    )
    max_input_len: PositiveInt | None = setting(
        "The most tokens in a prompt.", default=1024, added_bounds=True
    )
    max_beam_width: PositiveInt | None = setting(
        "The most beams of a request.", default=1, added_bounds=True
    )
    enable_attention_dp: bool = setting(
        "Give each rank all the KV heads of its own requests.", default=False, status="beta"
    )

    def _resolve(self) -> None:
        """Replace null with the default, in the fields where null stands for that."""
        for name in ("max_num_tokens", "max_batch_size", "max_input_len", "max_beam_width"):
            if getattr(self, name) is None:
                self.fill(**{name: LlmArgs.model_fields[name].default})
