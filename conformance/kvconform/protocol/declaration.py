"""What an adapter says about its backend. The suite holds it to exactly this."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Annotated, Literal, get_args

from kvconform.protocol.bounds import AtLeast, Positive, Truthy

PROTOCOL_VERSION = 1

Quirk = Literal[
    "crowded_block",
    "one_snapshot_a_block",
    "held_back_windows",
    "draft_windows",
    "last_prompt_token",
    "turn_at_each_attempt",
    "cut_inside_a_block",
    "copy_counts_at_once",
    "late_copy_is_a_miss",
]
"""Ways in which TensorRT-LLM does less than the spec asks. docs/adapters.md describes each."""
TRTLLM_QUIRKS: tuple[Quirk, ...] = get_args(Quirk)
"""All of them, for a manager that behaves as TensorRT-LLM's does."""


class Capability(str, Enum):
    """Something optional that a backend can do. A case that needs an undeclared one is not run."""

    REUSE = "reuse"
    """Requests reuse the KV of a prefix that an earlier request computed."""
    PARTIAL_REUSE = "partial_reuse"
    """A hit may end inside a block."""
    ENABLE_BLOCK_REUSE = "enable_block_reuse"
    """The `kv_cache_config` switch of this name takes effect."""
    ENABLE_PARTIAL_REUSE = "enable_partial_reuse"
    """The `kv_cache_config` switch of this name takes effect."""
    COPY_ON_PARTIAL_REUSE = "copy_on_partial_reuse"
    """The `kv_cache_config` switch of this name takes effect."""
    LORA = "lora"
    """`Scope.lora_id` separates caches."""
    SALT = "salt"
    """`Scope.salt` separates caches."""
    MEDIA = "media"
    """`Request.media` separates caches."""
    PROBE = "probe"
    """Managers are `Probing`."""
    POLICIES = "policies"
    """`block_reuse_config.policy` decides when tokens become reusable."""
    WINDOW = "window"
    """Sliding-window layers."""
    WINDOW_MIXES = "window_mixes"
    """Windows of several sizes in one model."""
    SINKS = "sinks"
    """Sliding-window layers with attention sinks."""
    RECURRENT = "recurrent"
    """Recurrent layers. With `POLICIES`, `mamba_state_config` says where snapshots are taken."""
    COMPRESSED = "compressed"
    """Layers that store one entry for several tokens."""
    BRANCH_SNAPSHOTS = "branch_snapshots"
    """`mamba_state_config.enable_branch_snapshot` takes effect."""
    PREFILL_ONLY = "prefill_only"
    """`Request.prefill_only` saves the copy of the last page and state."""
    CONVERSATIONS = "conversations"
    """`per_conversation` tracks turns by `Request.conversation`."""
    CLOSE_CONVERSATION = "close_conversation"
    """Managers are `ClosingConversations`."""
    STATS = "stats"
    """Managers are `Counting`."""
    EVENTS = "events"
    """Managers are `Announcing`, where `event_buffer_max_size` is set."""
    REVERT = "revert"
    """Managers are `Reverting`."""
    TENSORS = "tensors"
    """Managers are `OwningTensors`. Otherwise they list copies, and the suite keeps the memory."""
    CONNECTOR = "connector"
    """Managers call `Setup.connector`."""
    CONNECTOR_MIXES = "connector_mixes"
    """A connector works together with every layer kind, tier and draft that is declared."""
    STORE = "store"
    """The backend has a connector of its own, for a store in `Setup.store`. Needs `TENSORS`."""
    DTYPE = "dtype"
    """`kv_cache_config.dtype` takes effect, as `float16` or `bfloat16`."""
    LAYOUTS = "layouts"
    """`Setup.other_layout` takes effect."""
    RANKS = "ranks"
    """`Setup.ranks` takes effect."""
    FORK = "fork"
    """The manager is `Forking`."""
    TREE_DRAFTS = "tree_drafts"
    """The manager is `SpeculatingOnTrees`. Needs `DRAFTS`."""
    RECURRENT_DRAFTS = "recurrent_drafts"
    """Recurrent models take drafts: each position of their step has a state page of its own."""
    WEIGHT_UPDATES = "weight_updates"
    """The manager is `Updating`."""
    REPLICAS = "replicas"
    """Copies of the manager in separate processes agree, and `Setup.replicas` takes effect. The
    implementation can be pickled."""
    DISAGGREGATED = "disaggregated"
    """It can be a prefill or a decode server: a load may end inside a block, and loads do not
    starve each other. Needs `CONNECTOR`."""
    HOST_TIER = "host_tier"
    """`host_cache_size` takes effect."""
    DISK_TIER = "disk_tier"
    """`disk_cache_size` takes effect."""
    SUSPEND = "suspend"
    """Managers are `Suspending`."""
    PRIORITIES = "priorities"
    """`Request.priority` orders eviction."""
    RESET = "reset"
    """Managers are `Resetting`."""
    DRAFTS = "drafts"
    """Managers of models without recurrent layers are `Speculating`."""
    RUN_AHEAD = "run_ahead"
    """The next step may be reserved before this one has run."""
    LORA_NAMES = "lora_names"
    """It is told which adapter each LoRA id stands for: `Setup.lora_name`. Needs `LORA`."""
    MAX_TOKENS = "max_tokens"
    """It is told `Request.max_tokens`, and may take the pages of all those tokens at once."""
    SCALES = "scales"
    """Layers with `Layer.scales`. Needs `TENSORS`."""
    CACHED_PAGES = "cached_pages"
    """Managers are `Listing`, so hits can be judged after an eviction too. Needs `REUSE`."""
    GROUP_BLOCK_SIZES = "group_block_sizes"
    """Layers with a `tokens_per_block` of their own, and layers that are never cached."""
    CLOCK = "clock"
    """Managers are `Clocked`, and `Setup.transfer_timeout` takes effect. Needs `CONNECTOR`."""
    BYTE_BUDGET = "byte_budget"
    """`Setup.rank_bytes` and `Layer.heads` take effect, and pools tell their `page_bytes`."""
    DRAFT_CACHE = "draft_cache"
    """Layers of a draft model, with `Layer.is_draft`."""
    DROP_EXTENDED_TURNS = "drop_extended_turns"
    """`block_reuse_config.drop_extended_turns` takes effect. Needs `CONVERSATIONS`."""
    WINDOW_BRANCH_SNAPSHOTS = "window_branch_snapshots"
    """`block_reuse_config.enable_branch_snapshot` takes effect, for windows as for states."""
    OFFLOAD_PRIORITY = "offload_priority"
    """`cold_tier_offload_min_priority` takes effect. Needs `PRIORITIES` and `HOST_TIER`."""
    RETENTION_RANGES = "retention_ranges"
    """`Request.retention` takes effect, and managers are `Clocked`. Needs `PRIORITIES`."""
    DISK_COPIES = "disk_copies"
    """`disk_write_through` and `disk_keep_copy_after_restore` take effect. Needs `DISK_TIER`."""
    CONFIG = "config"
    """The implementation is `Parsing`."""
    CONFIG_1_4 = "config_1_4"
    """Its parser takes those keys of TensorRT-LLM 1.4 that no other capability names. Needs
    `CONFIG`."""


@dataclass(frozen=True)
class Declaration:
    """An implementation's identity, and what it supports in every configuration."""

    name: str
    version: str
    capabilities: Collection[Capability] = ()
    block_sizes: Collection[Positive] | None = None
    """The values of `tokens_per_block` that it takes. `None` means any."""
    protocol: int = PROTOCOL_VERSION
    warnings: Sequence[str] = ()
    """Shown with the verdict: for example, that this version of the backend has not been tried."""
    device: str | None = None
    """Where its tensors are without `--device`, for the report."""
    connector: str | None = None
    """Names the backend's own connector, if that is the subject. Only cases with `Setup.store` are
    then run, and managers are `Transferring`. Needs `STORE`."""
    has_threads: Truthy = False
    """Whether that connector works in the background, so that timing decides in which step a
    transfer ends. A seed does not fix a walk then, and the default run has none."""


@dataclass(frozen=True)
class Traits:
    """The valid choices that one manager makes. None of them weakens the content check."""

    publishes: Literal["reserved", "computed", "next_step", "prefilled", "finished"] = "computed"
    """When prompt blocks become reusable: once their step is reserved, once it has run, once the
    request's next step is reserved, once their prompt's last chunk has run, or once their request
    has finished."""
    reuses_generated: bool = False
    """Whether generated tokens are reusable too, at the latest when their request has finished."""
    hit_granularity: Positive = 1
    """With partial reuse in effect, hits are required in steps of this many tokens."""
    retention: Literal["every_block", "prompt_end", "unspecified"] = "every_block"
    """For a backend without policies: where windows and states stay reusable. `every_block` keeps
    each window page, and the state wherever a prefill step ends on a block boundary. `prompt_end`
    keeps those that the last boundary before a prompt's end needs."""
    eviction: Literal["lru", "leaf_lru", "by_use", "unspecified"] = "unspecified"
    """`lru`: the prefix that was released longest ago loses its blocks first, from the tail.
    `leaf_lru`: the same order, but a leaf of the tree goes whole. `by_use`: as that, but a lookup
    or a commit may count in place of the release."""
    keeps_preempted: bool = True
    """Whether the pages that only a preempted request holds stay reusable."""
    recovers_async_loads: bool = False
    """Whether a request is computed instead when its asynchronous load fails."""
    recovers_sync_loads: bool = False
    """The same for a load that fails during the request's first step."""
    sheds_windows: bool = True
    """Whether pages that have left a window are given back by the next reservation. If not, a
    request may hold any of them until it is released."""
    spare_pages: int = 0
    """How many pages per group a request may hold beyond those that its tokens need."""
    quirks: Sequence[Quirk] = ()
    """Those of `TRTLLM_QUIRKS` that the manager has."""
    recomputes_in_place: bool = False
    """Whether a prompt of whole blocks that are all cached computes its last token in the cached
    page. Its hit then ends inside a block, even without partial reuse."""
    shares_store: bool = True
    """Whether other managers find what its own connector has saved. A cache in memory does not."""
    store_granularity: int = 1
    """Hits in its store are required in steps of this many tokens, and of whole blocks. With 0,
    none is."""
    counters: Sequence[str] | None = None
    """The fields of `Stats` that it keeps. `None` means all that count blocks and snapshots."""
    announces_copies: bool = False
    """Whether events announce and remove each copy of a block, so that a router counts them."""
    publishes_past_forks: bool = True
    """If not, nothing is owed of a prompt whose hit stopped short for want of window pages."""
    hits_inside_media: bool = True
    """If not, no hit is required that ends inside a media item."""
    recomputed_blocks: int = 0
    """No hit is required in this many last blocks of a match, as a draft model computes them."""
    clears_states: bool = False
    """Whether it zeroes the state page of a step from position 0. If not, its model ignores it."""
    updates_under_transfers: bool = False
    """Whether it can be given new weights while a load or a save is under way, or before a
    request that was loaded has been granted a step."""
    has_pages: bool = True
    """If not, each request owns its KV, and a hit is a copy. A pool then counts the entries of the
    cache, and may lose any once `usage` shows none free. Needs `Capability.TENSORS`."""
    token_limit: Annotated[int, AtLeast(2**19)] = 2**31
    """A prompt need not be reused if it has an id from this one up."""
    makes_room: bool = False
    """Whether it preempts or swaps out by itself, so that requests which each fit alone all end."""


@dataclass(frozen=True)
class Pool:
    """A range of pages. Page `p` has the slots from `p * slots_per_page` on."""

    pages: int
    """How many pages requests can use."""
    slots_per_page: Positive
    reserved: int = 0
    """How many more page numbers exist that are never handed out, such as a null block."""
    tier: Literal["device", "host", "disk"] = "device"
    page_bytes: int = 0
    """The memory that one page takes on a rank, padding included. Read under `Setup.rank_bytes`."""


@dataclass(frozen=True)
class Group:
    """Layers of one kind that share a block table."""

    layers: Sequence[int]
    """Indices into `Setup.layers`."""
    pool: int = 0
    ring: Truthy = False
    """Whether new positions overwrite old ones, so that a step must read before it writes."""
    tokens_per_block: int = 0
    """The size of its blocks, if its layers have one of their own."""


@dataclass(frozen=True)
class Layout:
    """What is in effect in one manager."""

    tokens_per_block: int
    pools: Sequence[Pool]
    groups: Sequence[Group]
    traits: Traits = field(default_factory=Traits)
