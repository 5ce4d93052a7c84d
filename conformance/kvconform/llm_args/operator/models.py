"""kvref's models, widened by the keys that only old releases or development builds take.

`releases.yaml` narrows them again for one release. The manifest, and so the `config` profile, is
built from kvref's models alone: a key that is added here is demanded of no parser.
"""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from kvconform.llm_args.operator import rules
from kvref import config
from kvref.config.cache import Fraction, PositiveFinite, Text
from kvref.config.section import Section

BLOCK = "kv_cache_config"
CONNECTOR = "kv_connector_config"
BLOCKS = (BLOCK, CONNECTOR)

_REMOTE = (BLOCK, "remote_cache_config")

RemoteTimeout = Annotated[float, Field(gt=0, le=1e6)]


class _OwnSection(Section):
    """A section that kvref lacks. kvref's hints search only the direct subclasses of `Section`."""


class RemoteTransportConfig(_OwnSection):
    location = (*_REMOTE, "transport")
    rules = rules.REMOTE_TRANSPORT

    kind: Literal["nixl", "fabric"]
    ucx_devices: Text | None = None
    transfer_timeout_s: RemoteTimeout = 30.0
    donor_reserve_size: NonNegativeInt = 24 << 30
    compact_host_memory: bool = False


class RemoteDonorConfig(_OwnSection):
    location = (*_REMOTE, "donor")

    size: Annotated[int, Field(ge=1 << 30)]


class RemoteExpectedDonorsConfig(_OwnSection):
    location = (*_REMOTE, "level", "expected")

    num_donors: PositiveInt
    claim_size: PositiveInt


class RemoteLevelConfig(_OwnSection):
    location = (*_REMOTE, "level")

    size: PositiveInt
    pool_ratio: Annotated[list[PositiveFinite], Field(min_length=1)] | None = None
    expected: RemoteExpectedDonorsConfig | None = None
    donor_wait_timeout_s: RemoteTimeout = 900.0


class RemoteCacheConfig(_OwnSection):
    location = _REMOTE
    rules = rules.REMOTE

    directory: Text
    transport: RemoteTransportConfig = Field(
        default_factory=lambda: RemoteTransportConfig(kind="nixl")
    )
    donor: RemoteDonorConfig | None = None
    level: RemoteLevelConfig | None = None


class KvCacheConfig(config.KvCacheConfig):
    rules = rules.CACHE

    remote_cache_config: RemoteCacheConfig | None = None

    free_gpu_memory_fraction: Fraction | None = 0.9  # type: ignore[assignment]

    block_reuse_policy: Literal["all_reusable", "per_request", "per_conversation"] = "all_reusable"
    defer_context_only_release: bool = False
    defer_generation_only_release: bool = False
    deferred_release_thread: bool = False
    enable_disagg_completion_reservation: bool = False
    mixed_precision_reuse: Literal["default", "strict", "recompute"] = "default"
    onboard_blocks: bool = True


class MooncakeStoreConfig(config.MooncakeStoreConfig):
    # kvref warns that stage_through_host cannot be false, which is true of only some builds.
    rules = ()

    group_blocks: bool = False
    soft_pin_ttl_ms: int | None = None


class KvCacheConnectorConfig(config.KvCacheConnectorConfig):
    mooncake_store: MooncakeStoreConfig | None = None
    control_grace_sec: PositiveFinite = 60.0
    transfer_timeout_sec: PositiveFinite = 600.0


class ServerArgs(config.LlmArgs):
    rules = rules.TOP_LEVEL

    kv_cache_config: KvCacheConfig = Field(default_factory=KvCacheConfig)
    kv_connector_config: KvCacheConnectorConfig | None = None
    context_parallel_size: int = 1
    pipeline_parallel_size: int = 1
