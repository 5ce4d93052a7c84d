"""`kv_cache_config` and the sections inside it."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, Strict

from kvref.config import rules
from kvref.config.section import Section, setting

Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFinite = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Text = Annotated[str, Field(min_length=1)]
RecurrentWindow = Literal[-2147483647]
DataType = Annotated[
    Literal[
        "auto",
        "fp8",
        "fp8_ds_mla",
        "nvfp4",
        "mixed_nvfp4_fp8",
        "mixed_nvfp4_float16",
        "mixed_nvfp4_bfloat16",
        "float16",
        "bfloat16",
        "float32",
        "int64",
        "int32",
        "int8",
        "bool",
    ],
    BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name),
]


class BlockReuseConfig(Section):
    """When blocks become reusable, and how long they are kept."""

    location = ("kv_cache_config", "block_reuse_config")
    rules = rules.BLOCK_REUSE

    policy: Literal["all_reusable", "per_request", "per_conversation"] = setting(
        "Blocks are committed after each prefill chunk (all_reusable) or after the last one "
        "(per_request). per_conversation also holds on to a conversation's latest turns.",
        default="all_reusable",
        status="prototype",
    )
    max_num_turns: PositiveInt = setting(
        "How many ended turns keep their window blocks and recurrent state under per_conversation.",
        default=1,
        status="prototype",
    )
    drop_extended_turns: bool = setting(
        "Under per_conversation, a turn releases the earlier turns whose tokens it extends.",
        default=False,
        status="prototype",
    )
    enable_branch_snapshot: bool = setting(
        "Also keep the window blocks and recurrent state where a prompt departs from the cache.",
        default=False,
        status="prototype",
    )
    swa_endpoint_rewind_tokens: NonNegativeInt = setting(
        "How many tokens before the final window are spared from early eviction.",
        default=0,
        status="prototype",
    )


class MambaStateConfig(Section):
    """Where a recurrent state is saved for reuse."""

    location = ("kv_cache_config", "mamba_state_config")

    periodic_snapshot_interval: NonNegativeInt = setting(
        "The distance between snapshots, in tokens. 0 takes none.", default=0, status="prototype"
    )
    additional_snapshot_offsets_from_start: list[Annotated[PositiveInt, Strict()]] = setting(
        "More snapshot positions. One beyond the prompt is passed over.",
        default=[],
        status="prototype",
    )
    additional_snapshot_offsets_from_end: list[Annotated[NonNegativeInt, Strict()]] = setting(
        "More snapshot positions, as distances back from the prompt's end.",
        default=[],
        status="prototype",
    )
    enable_branch_snapshot: bool = setting(
        "An alias of block_reuse_config.enable_branch_snapshot.",
        default=False,
        status="deprecated",
    )
    cold_tier_states_per_request: Annotated[PositiveInt, Strict()] | None = setting(
        "The host and disk tiers are divided between states and attention pages as if each "
        "request kept this many states. With null they are divided as the GPU's memory is.",
        default=None,
        status="prototype",
    )

    @property
    def has_points(self) -> bool:
        """Whether any setting of this section asks for a snapshot."""
        return bool(
            self.periodic_snapshot_interval
            or self.additional_snapshot_offsets_from_start
            or self.additional_snapshot_offsets_from_end
            or self.enable_branch_snapshot
        )


class KvPoolRebalanceConfig(Section):
    """When memory moves between pools, if enable_kv_pool_rebalance is on."""

    location = ("kv_cache_config", "kv_pool_rebalance_config")

    min_sampled_kv_caches: NonNegativeInt = setting(
        "No memory moves until this many requests have ended.", default=2000, status="prototype"
    )
    cooldown_secs: Annotated[float, Field(ge=0, allow_inf_nan=False)] = setting(
        "After a move, the next one waits at least this many seconds.",
        default=120.0,
        status="prototype",
    )
    target_ratio_update_interval: PositiveInt = setting(
        "The pools' ideal shares are worked out anew each time this many requests have ended.",
        default=100,
        status="prototype",
    )
    ratio_tolerance: PositiveFinite = setting(
        "Memory moves once a pool's share and its ideal differ by more than this factor of the "
        "lower one.",
        default=0.25,
        status="prototype",
    )
    moving_average_decay: Annotated[float, Field(gt=0, lt=1)] = setting(
        "The weight of the past in the average request, from which the ideal shares follow.",
        default=0.9999,
        status="prototype",
    )
    check_interval: PositiveInt = setting(
        "A move is considered once in this many steps.", default=10, status="prototype"
    )


class KvEventsConfig(Section):
    """How cache events are pushed to subscribers."""

    location = ("kv_cache_config", "kv_events_config")
    rules = rules.EVENTS

    enable_kv_cache_events: bool = setting("Publish events.", default=False)
    publisher: Literal["null", "zmq"] | None = setting(
        'The transport. Left out, it is "zmq" with events on and "null" with them off.',
        default=None,
    )
    endpoint: Text = setting("The address to publish on.", default="tcp://*:5557")
    replay_endpoint: Text | None = setting("The address that replays past events.", default=None)
    topic: str = setting("The topic of each message.", default="")
    buffer_steps: PositiveInt = setting("How many steps are kept for replay.", default=10_000)
    hwm: PositiveInt = setting("The socket's high-water mark.", default=100_000)
    max_queue_size: PositiveInt = setting("How many events may wait to be sent.", default=100_000)

    def _resolve(self) -> None:
        if self.publisher is None:
            self.fill(publisher="zmq" if self.enable_kv_cache_events else "null")


class KvCacheConfig(Section):
    """The size, tiers and reuse of the KV cache."""

    location = ("kv_cache_config",)
    rules = (*rules.CACHE, *rules.CACHE_DEPRECATIONS)

    enable_block_reuse: bool = setting("Let requests share common prefixes.", default=True)
    enable_partial_reuse: bool = setting("Let a hit stop inside a block.", default=True)
    copy_on_partial_reuse: bool = setting(
        "Serve a partial hit on a block that is in use from a copy.", default=True
    )
    tokens_per_block: PositiveInt = setting("The size of a block.", default=32, added_bounds=True)
    max_tokens: PositiveInt | None = setting(
        "A cap on the cache, in tokens. The lowest cap applies.", default=None, added_bounds=True
    )
    free_gpu_memory_fraction: Fraction = setting(
        "A cap on the cache, as a share of the GPU memory that is free.", default=0.9
    )
    max_gpu_total_bytes: NonNegativeInt = setting(
        "A cap on the cache, in bytes. 0 sets none.", default=0
    )
    host_cache_size: NonNegativeInt | None = setting(
        "The bytes of host memory that blocks are offloaded to.", default=None, added_bounds=True
    )
    host_cache_bind_to_gpu_numa_node: bool = setting(
        "Take all of the host tier from the NUMA node that the GPU is attached to.",
        default=False,
        status="prototype",
    )
    disk_cache_size: NonNegativeInt | None = setting(
        "The bytes of disk that blocks are offloaded to.", default=None
    )
    disk_cache_path: str | None = setting("An existing directory for the disk tier.", default=None)
    disk_io_threads: Annotated[int, Field(ge=0, le=256)] = setting(
        "How many threads read and write the disk tier in the background. 0 starts none.",
        default=0,
        status="prototype",
    )
    disk_keep_copy_after_restore: bool = setting(
        "A block that is read back from disk keeps its copy there.",
        default=False,
        status="prototype",
    )
    disk_write_through: bool = setting(
        "A reusable block that moves from the GPU to the host tier also gets a copy on disk, "
        "if there is room.",
        default=False,
        status="prototype",
    )
    disk_protected_copy_fraction: Fraction = setting(
        "Up to this share of the disk tier, those two kinds of copy outlast the blocks that are "
        "only on disk. Beyond it, copies go first.",
        default=1.0,
        status="prototype",
    )
    disk_prefetch_num_reqs: NonNegativeInt = setting(
        "For how many queued requests blocks are read ahead from disk.", default=0
    )
    cold_tier_offload_min_priority: int | None = setting(
        "The lowest priority at which an evicted block is offloaded.", default=None
    )
    secondary_offload_min_priority: int | None = setting(
        "An alias of cold_tier_offload_min_priority.", default=None, status="deprecated"
    )
    max_attention_window: (
        Annotated[list[PositiveInt | RecurrentWindow], Field(min_length=1)] | None
    ) = setting(
        "Each layer's window; a short list repeats. -2147483647 marks a recurrent layer.",
        default=None,
    )
    sink_token_length: int | None = setting("Ignored.", default=None, status="deprecated")
    cross_kv_cache_fraction: Fraction | None = setting(
        "The share that an encoder-decoder model gives to cross-attention.", default=None
    )
    use_uvm: bool = setting("Allocate the cache in unified memory.", default=False)
    dtype: DataType = setting("The type of a cached element, in any letter case.", default="auto")
    mixed_precision_first_n: NonNegativeInt = setting(
        "With a mixed dtype, this many tokens at a request's start also get the more precise type.",
        default=256,
        status="prototype",
    )
    mixed_precision_last_n: NonNegativeInt = setting(
        "With a mixed dtype, this many tokens at a request's end also get the more precise type.",
        default=256,
        status="prototype",
    )
    event_buffer_max_size: NonNegativeInt = setting(
        "How many events are kept for polling. 0 records none.", default=0, added_bounds=True
    )
    attention_dp_events_gather_period_ms: NonNegativeInt = setting(
        "How often the ranks' events are gathered.", default=5, added_bounds=True
    )
    kv_events_config: KvEventsConfig | None = setting(
        "How events are pushed to subscribers.", default=None, status="prototype"
    )
    kv_cache_event_hash_algo: Literal["auto", "v1_block_key", "v2_sha256", "v2_sha256_64"] = (
        setting("The hash that names a block in events.", default="auto", status="prototype")
    )
    iteration_stats_interval: PositiveInt = setting(
        "Statistics are sampled once in this many steps.", default=1
    )
    use_kv_cache_manager_v2: bool | Literal["auto"] = setting(
        'Use the V2 manager. "auto" leaves it to the model, and falls back to V1.',
        default=True,
        status="prototype",
    )
    enable_swa_scratch_reuse: bool = setting(
        "Prefill windowed layers through scratch blocks.", default=False, status="prototype"
    )
    max_util_for_resume: Annotated[float, Field(gt=0, le=1)] = setting(
        "No suspended request resumes while the cache is fuller than this.",
        default=0.95,
        status="prototype",
    )
    enable_kv_pool_rebalance: bool = setting(
        "Move memory between pools at run time.", default=False, status="prototype"
    )
    kv_pool_rebalance_config: KvPoolRebalanceConfig = setting(
        "When memory moves between pools.",
        default_factory=KvPoolRebalanceConfig,
        status="prototype",
    )
    pool_ratio: Annotated[list[Annotated[float, Field(gt=0)]], Field(min_length=1)] | None = (
        setting(
            "Each layer group's first share of the GPU bytes. The shares sum to 1.",
            default=None,
            status="prototype",
        )
    )
    avg_seq_len: PositiveInt | None = setting(
        "A typical length, to size the pools by when there is no pool_ratio.",
        default=None,
        status="prototype",
    )
    fp8_context_mla_kv_len_cap: int | None = setting(
        "How many tokens the fp8 MLA workspace is sized for.", default=None, status="prototype"
    )
    mamba_ssm_cache_dtype: Literal["auto", "float16", "bfloat16", "float32"] = setting(
        "The type of an element of a recurrent state.", default="auto"
    )
    mamba_ssm_stochastic_rounding: bool = setting(
        "Round a float16 state stochastically.", default=False
    )
    mamba_ssm_philox_rounds: PositiveInt = setting(
        "The Philox rounds behind stochastic rounding.", default=10
    )
    mamba_state_cache_interval: NonNegativeInt | None = setting(
        "An alias of mamba_state_config.periodic_snapshot_interval.",
        default=None,
        status="deprecated",
        exclude=True,
    )
    mamba_state_config: MambaStateConfig = setting(
        "Where a recurrent state is saved for reuse.", default_factory=MambaStateConfig
    )
    block_reuse_config: BlockReuseConfig = setting(
        "When blocks become reusable, and how long they are kept.",
        default_factory=BlockReuseConfig,
        status="prototype",
    )

    @property
    def least_offloaded_priority(self) -> int:
        """The lowest priority at which a block is offloaded, which is 0 if it is not set."""
        return self.cold_tier_offload_min_priority or 0

    def _resolve(self) -> None:
        if self.cold_tier_offload_min_priority is None:
            self.fill(cold_tier_offload_min_priority=self.secondary_offload_min_priority)
        if self.enable_block_reuse and self.mamba_state_config.enable_branch_snapshot:
            reuse = self.block_reuse_config.model_copy()
            reuse.fill(enable_branch_snapshot=True)
            self.fill(block_reuse_config=reuse)
        interval = self.mamba_state_cache_interval
        if self.block_reuse_config.policy == "per_conversation":
            interval = 0
        if interval is not None:
            # The caller may have passed an instance that it still uses.
            snapshots = self.mamba_state_config.model_copy()
            snapshots.fill(periodic_snapshot_interval=interval)
            self.fill(mamba_state_config=snapshots)
