"""The settings that kvref acts on, under TensorRT-LLM's names and with its defaults."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class BlockReuseConfig(_Section):
    policy: Literal["all_reusable", "per_request", "per_conversation"] = "all_reusable"
    max_num_turns: PositiveInt = 1


class MambaStateConfig(_Section):
    periodic_snapshot_interval: NonNegativeInt = 0
    additional_snapshot_offsets_from_start: list[PositiveInt] = []
    additional_snapshot_offsets_from_end: list[NonNegativeInt] = []
    enable_branch_snapshot: bool = False


class KvCacheConfig(_Section):
    enable_block_reuse: bool = True
    enable_partial_reuse: bool = True
    copy_on_partial_reuse: bool = True
    tokens_per_block: PositiveInt = 32
    max_tokens: PositiveInt | None = None
    free_gpu_memory_fraction: float = Field(default=0.9, ge=0, le=1)
    max_gpu_total_bytes: NonNegativeInt = 0
    max_util_for_resume: float = Field(default=0.95, gt=0, le=1)
    dtype: Literal["auto", "float16", "bfloat16", "float32", "fp8"] = "auto"
    host_cache_size: NonNegativeInt | None = None
    disk_cache_size: NonNegativeInt | None = None
    disk_cache_path: str | None = None
    event_buffer_max_size: NonNegativeInt = 0
    mamba_state_config: MambaStateConfig = Field(default_factory=MambaStateConfig)
    block_reuse_config: BlockReuseConfig = Field(default_factory=BlockReuseConfig)


class KvCacheConnectorConfig(_Section):
    connector_module: str
    connector_scheduler_class: str
    connector_worker_class: str
    server_url: str | None = None


class LlmArgs(_Section):
    kv_cache_config: KvCacheConfig = Field(default_factory=KvCacheConfig)
    kv_connector_config: KvCacheConnectorConfig | None = None
    max_seq_len: PositiveInt | None = None
