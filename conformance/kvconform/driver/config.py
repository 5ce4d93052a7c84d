"""What is under test, the configuration of one manager, and the settings in effect in it."""

from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kvconform import protocol
from kvconform.protocol import Capability, Connector, Layer, Setup, Traits

MOST_BLOCKS = 2**25
"""The largest pool that a command makes. Managers spend gigabytes of host memory on it."""
GIVEN_FIELDS = (
    "connector",
    "store",
    "max_drafts",
    "other_layout",
    "ranks",
    "store_blocks",
    "replicas",
    "transfer_timeout",
)
"""The fields of `Config` that stories and scenarios set directly, by the field's name."""
_BRANCH_SNAPSHOTS = "block_reuse_config.enable_branch_snapshot"
_DROP_EXTENDED = "block_reuse_config.drop_extended_turns"
_LEAST_OFFLOADED = "cold_tier_offload_min_priority"
_POOLS_IN_A_REQUEST = 4
"""No case makes a request that is longer than this many times its pool."""


@dataclass(frozen=True)
class Subject:
    """The implementation under test, with the options of the run."""

    implementation: protocol.Implementation
    declaration: protocol.Declaration
    options: Mapping[str, str] = field(default_factory=dict)
    device: str | None = None
    seed: int = 0
    traits: Mapping[str, Any] = field(default_factory=dict)
    """Traits that override those which its managers declare."""


@dataclass(frozen=True)
class Config:
    """The model and the settings that a case asks for. A manager gets them as a `Setup`."""

    llm_args: Mapping[str, Any]
    layers: tuple[Layer, ...]
    connector: bool = False
    store: bool = False
    """Whether the backend's own connector is attached, on a folder that the suite makes."""
    model: str = "model"
    max_drafts: int = 0
    books_only: bool = False
    """Whether steps are reported without a forward pass, and nothing is read but the grants."""
    padded_states: bool = False
    other_layout: bool = False
    ranks: int = 1
    store_blocks: int | None = None
    replicas: int = 1
    lora_prefix: str = ""
    transfer_timeout: int | None = None
    rank_bytes: tuple[int, ...] = ()

    def setting(self, path: str, default: Any = None) -> Any:
        """The value at a dotted path below `kv_cache_config`."""
        value = self.llm_args["kv_cache_config"]
        for key in path.split("."):
            if key not in value:
                return default
            value = value[key]
        return value

    @property
    def block(self) -> int:
        return int(self.setting("tokens_per_block"))

    @property
    def policy(self) -> str:
        return str(self.setting("block_reuse_config.policy", "all_reusable"))

    @property
    def has_state(self) -> bool:
        return any(layer.kind == "recurrent" for layer in self.layers)

    @property
    def has_draft_model(self) -> bool:
        return any(layer.is_draft for layer in self.layers)

    @property
    def has_uneven_groups(self) -> bool:
        """Whether some layer has blocks of its own, or is never cached."""
        return any(layer.tokens_per_block or not layer.is_cached for layer in self.layers)

    @property
    def has_tiers(self) -> bool:
        return bool(self.setting("host_cache_size") or self.setting("disk_cache_size"))

    @property
    def has_branch_snapshots(self) -> bool:
        alias = self.setting("mamba_state_config.enable_branch_snapshot")
        return bool(alias or self.setting(_BRANCH_SNAPSHOTS))

    @property
    def least_offloaded_priority(self) -> int:
        """The lowest priority at which an evicted page moves to a lower tier.

        The setting has two names. If neither is given, this is TensorRT-LLM's default.
        """
        given = self.setting(_LEAST_OFFLOADED), self.setting("secondary_offload_min_priority")
        return next((int(priority) for priority in given if priority is not None), 30)

    @property
    def has_disk_copies(self) -> bool:
        keys = "disk_write_through", "disk_keep_copy_after_restore"
        return any(map(self.setting, keys))

    @property
    def has_events(self) -> bool:
        return bool(self.setting("event_buffer_max_size"))

    @property
    def uses_folder(self) -> bool:
        return bool(self.store or self.setting("disk_cache_size"))

    def with_settings(self, **settings: Any) -> "Config":
        cache = {**self.llm_args["kv_cache_config"], **settings}
        return replace(self, llm_args={**self.llm_args, "kv_cache_config": cache})

    def with_more_pages(self, pages: int) -> "Config":
        """Add this many pages to every group. A `pool_ratio` is dropped, so that each gets them."""
        if not pages:
            return self
        cache = {k: v for k, v in self.llm_args["kv_cache_config"].items() if k != "pool_ratio"}
        cache["max_tokens"] += pages * self.block
        more = pages * Setup(self.llm_args, self.layers).block_bytes
        rank_bytes = tuple(budget + more for budget in self.rank_bytes)
        llm_args = {**self.llm_args, "kv_cache_config": cache}
        return replace(self, llm_args=llm_args, rank_bytes=rank_bytes)

    def for_pools_of(self, pages: int) -> "Config":
        """Raise `max_seq_len` to suit a manager whose pools are larger than the case asked for.

        Cases size their requests by the pools, so a limit that no request could reach might
        otherwise come within reach. A limit that was within reach already is kept.
        """
        reach_as_asked = _POOLS_IN_A_REQUEST * self.setting("max_tokens")
        reach = _POOLS_IN_A_REQUEST * pages * self.block
        if not reach_as_asked <= self.llm_args["max_seq_len"] < reach:
            return self
        return replace(self, llm_args={**self.llm_args, "max_seq_len": reach})

    def setup(self, subject: Subject, connector: Connector, folder: Path | None) -> Setup:
        llm_args = deepcopy(self.llm_args)
        if folder and self.setting("disk_cache_size"):
            llm_args["kv_cache_config"]["disk_cache_path"] = str(folder)
        return Setup(
            llm_args=llm_args,
            layers=self.layers,
            options=dict(subject.options),
            device=subject.device,
            connector=connector if self.connector else None,
            model=self.model,
            store=folder if self.store else None,
            max_drafts=self.max_drafts,
            books_only=self.books_only,
            padded_states=self.padded_states,
            other_layout=self.other_layout,
            ranks=self.ranks,
            store_blocks=self.store_blocks,
            replicas=self.replicas,
            lora_prefix=self.lora_prefix,
            transfer_timeout=self.transfer_timeout,
            rank_bytes=tuple(self.rank_bytes),
        )

    def needs(self) -> set[Capability]:
        """What a backend must declare before it can be given this configuration."""
        kinds = {layer.kind for layer in self.layers}
        wants = {
            Capability.POLICIES: self.policy != "all_reusable",
            Capability.PARTIAL_REUSE: self.setting("enable_partial_reuse") is True,
            Capability.COPY_ON_PARTIAL_REUSE: self.setting("copy_on_partial_reuse") is False,
            Capability.CONNECTOR: self.connector,
            Capability.CONNECTOR_MIXES: self.connector
            and (kinds != {"full"} or self.has_tiers or self.max_drafts),
            Capability.STORE: self.store,
            Capability.LAYOUTS: self.other_layout,
            Capability.SCALES: any(layer.scales for layer in self.layers),
            Capability.RANKS: self.ranks > 1,
            Capability.REPLICAS: self.replicas > 1,
            Capability.LORA_NAMES: self.lora_prefix,
            Capability.HOST_TIER: self.setting("host_cache_size"),
            Capability.DISK_TIER: self.setting("disk_cache_size"),
            Capability.DRAFTS: self.max_drafts,
            Capability.RECURRENT_DRAFTS: self.max_drafts and self.has_state,
            Capability.WINDOW: "window" in kinds,
            Capability.WINDOW_MIXES: len({layer.window for layer in self.layers} - {0}) > 1,
            Capability.SINKS: any(layer.sinks for layer in self.layers),
            Capability.RECURRENT: self.has_state,
            Capability.COMPRESSED: "compressed" in kinds,
            Capability.BRANCH_SNAPSHOTS: self.setting("mamba_state_config.enable_branch_snapshot"),
            Capability.WINDOW_BRANCH_SNAPSHOTS: self.setting(_BRANCH_SNAPSHOTS),
            Capability.DROP_EXTENDED_TURNS: self.setting(_DROP_EXTENDED),
            Capability.OFFLOAD_PRIORITY: self.setting(_LEAST_OFFLOADED) is not None,
            Capability.DISK_COPIES: self.has_disk_copies,
            Capability.EVENTS: self.has_events,
            Capability.GROUP_BLOCK_SIZES: self.has_uneven_groups,
            Capability.DRAFT_CACHE: self.has_draft_model,
            Capability.CLOCK: self.transfer_timeout,
            Capability.BYTE_BUDGET: self.rank_bytes or any(x.heads > 1 for x in self.layers),
        }
        return {capability for capability, wanted in wants.items() if wanted}


@dataclass(frozen=True)
class Settings:
    """The settings in effect in a manager. A switch whose capability it lacks is ignored."""

    block: int
    reuse: bool
    partial: bool
    copies: bool
    """Whether a partly matched block is copied. If not, it is taken over."""
    policy: str | None
    """`None` for a backend without policies, whose `publishes` trait decides."""
    traits: Traits
    max_drafts: int
    snapshots: Mapping[str, Any] | None
    """The `mamba_state_config` of a recurrent model under a policy."""
    max_turns: int | None
    """`None` where conversations are not tracked."""
    drops_extended_turns: bool
    branch_snapshots: bool
    lookahead: int
    """1 with a draft model, whose KV depends on the next token too, and otherwise 0."""

    @classmethod
    def of(cls, config: Config, declared: Collection[Capability], traits: Traits) -> "Settings":
        def switch(capability: Capability) -> bool:
            return capability not in declared or bool(config.setting(capability.value, True))

        policy = config.policy if Capability.POLICIES in declared else None
        snapshots = (
            config.setting("mamba_state_config", {}) if policy and config.has_state else None
        )
        tracks = policy == "per_conversation" and Capability.CONVERSATIONS in declared
        return cls(
            block=config.block,
            reuse=Capability.REUSE in declared and switch(Capability.ENABLE_BLOCK_REUSE),
            partial=Capability.PARTIAL_REUSE in declared
            and switch(Capability.ENABLE_PARTIAL_REUSE),
            copies=switch(Capability.COPY_ON_PARTIAL_REUSE),
            policy="per_request" if snapshots is not None and policy == "all_reusable" else policy,
            traits=traits,
            max_drafts=config.max_drafts,
            snapshots=snapshots,
            max_turns=config.setting("block_reuse_config.max_num_turns", 1) if tracks else None,
            drops_extended_turns=bool(config.setting(_DROP_EXTENDED)),
            branch_snapshots=config.has_branch_snapshots,
            lookahead=int(config.has_draft_model),
        )

    @property
    def counters(self) -> Collection[str]:
        usual = [name for name in vars(protocol.Stats()) if not name.endswith("_tokens")]
        return usual if self.traits.counters is None else self.traits.counters

    @property
    def min_snapshot(self) -> bool:
        return self.policy not in (None, "all_reusable")
