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
"""A quirk is a way in which TensorRT-LLM does less than the spec asks. The suite excuses it in a
manager that names it in `Traits.quirks`.

- `crowded_block`: the manager seeks no partial match among 32 or more sibling blocks.
- `one_snapshot_a_block`: the manager keeps only the latest snapshot in each block.
- `held_back_windows`: on a recurrent model, the manager frees no window page while a snapshot may
  lie ahead.
- `draft_windows`: the manager widens its windows by the number of drafts.
- `last_prompt_token`: a last prompt token that is computed alone counts as generation.
- `turn_at_each_attempt`: each attempt to schedule a request's first chunk begins its turn of the
  conversation, or warns of an overlap.
- `cut_inside_a_block`: without partial reuse, a match of whole blocks is cut back to the window or
  state that is cached for a partial block.
- `copy_counts_at_once`: `Stats.copied_blocks` counts a copy even if its step never runs.
- `late_copy_is_a_miss`: a copy counts as a miss if its source has left the cache since the lookup.
"""
TRTLLM_QUIRKS: tuple[Quirk, ...] = get_args(Quirk)
"""All the quirks, for a manager that behaves as TensorRT-LLM's does."""


class Capability(str, Enum):
    """An optional feature of a backend. A case that needs an undeclared one is not run."""

    REUSE = "reuse"
    """A request reuses the KV of a prefix that an earlier request has computed."""
    PARTIAL_REUSE = "partial_reuse"
    """A hit may end inside a block. Needs `reuse`."""
    ENABLE_BLOCK_REUSE = "enable_block_reuse"
    """The manager obeys `kv_cache_config.enable_block_reuse`. When that setting is false, every hit
    is 0. It is true if it is absent. Needs `reuse`."""
    ENABLE_PARTIAL_REUSE = "enable_partial_reuse"
    """The manager obeys `kv_cache_config.enable_partial_reuse`. When that setting is false, hits
    end at block boundaries (PART-2). It is true if it is absent. Needs `partial_reuse`."""
    COPY_ON_PARTIAL_REUSE = "copy_on_partial_reuse"
    """The manager obeys `kv_cache_config.copy_on_partial_reuse`. When that setting is false, a
    request takes over a partly matched block instead of copying it (PART-3). It is true if it is
    absent. Needs `partial_reuse`."""
    LORA = "lora"
    """Requests that differ in `Request.scope.lora_id` share no KV. Needs `reuse`."""
    SALT = "salt"
    """Requests that differ in `Request.scope.salt` share no KV. Needs `reuse`."""
    MEDIA = "media"
    """A hit ends before the first position at which `Request.media` differs, even though the
    placeholder tokens are equal. Needs `reuse`."""
    PROBE = "probe"
    """The manager can say how much of a prompt it has cached, without admitting a request. Needs
    `reuse`."""
    POLICIES = "policies"
    """The manager obeys `kv_cache_config.block_reuse_config.policy`, which decides when a prompt
    becomes reusable (POLICY-1 to POLICY-3). Needs `reuse`."""
    WINDOW = "window"
    """The manager takes sliding-window layers, in any mix with its other layer kinds."""
    WINDOW_MIXES = "window_mixes"
    """The manager takes a model whose layers have windows of several sizes. Needs `window`."""
    SINKS = "sinks"
    """The manager takes sliding-window layers with attention sinks, which also read the first
    `Layer.sinks` positions. Needs `window`."""
    RECURRENT = "recurrent"
    """The manager takes recurrent layers, such as Mamba's, in any mix with its other layer kinds.
    If it also declares `policies`, `kv_cache_config.mamba_state_config` says at which positions it
    caches a snapshot of the state (SNAP-2)."""
    COMPRESSED = "compressed"
    """The manager takes layers that store one entry for every `Layer.ratio` tokens, in any mix with
    its other layer kinds."""
    BRANCH_SNAPSHOTS = "branch_snapshots"
    """The manager obeys `kv_cache_config.mamba_state_config.enable_branch_snapshot`. It then caches
    the recurrent state at the point where a prompt departs from the cached tokens (SNAP-3). Needs
    `policies` and `recurrent`."""
    PREFILL_ONLY = "prefill_only"
    """When a request has `Request.prefill_only`, the manager moves its last page and its recurrent
    state into the cache instead of copying them. Needs `reuse`."""
    CONVERSATIONS = "conversations"
    """Under the policy `per_conversation`, the manager treats requests with one
    `Request.conversation` as turns of a conversation. It keeps the window pages and states of only
    the latest turns (CONV-1 to CONV-6). Pass on each warning about overlapping turns as a `Notice`.
    Needs `policies`."""
    CLOSE_CONVERSATION = "close_conversation"
    """The manager can be told that a conversation has ended. Needs `conversations`."""
    STATS = "stats"
    """The manager counts the blocks that it reuses, misses and allocates (STAT-1). The trait
    `counters` says which fields of `Stats` it keeps."""
    EVENTS = "events"
    """When `kv_cache_config.event_buffer_max_size` is set, the manager announces the blocks that it
    stores and removes. The suite compares the events with the answers of `probe`. If you do not
    declare `probe`, it checks only their form. Needs `reuse`."""
    REVERT = "revert"
    """The manager can take back a step that was reserved and will not run."""
    TENSORS = "tensors"
    """The backend owns the KV tensors and makes its own copies, and the suite reads and writes
    through it. Without this capability, the suite keeps the memory and the manager lists its copies
    in `Reservation.copies`."""
    CONNECTOR = "connector"
    """The backend can drive a KV connector, which is a plug-in that loads and saves KV. When
    `Setup.connector` is not `None`, the adapter passes the backend's connector calls on to it."""
    CONNECTOR_MIXES = "connector_mixes"
    """A connector works together with every layer kind and tier that you declare, and with drafts
    if you declare them. Needs `connector`."""
    STORE = "store"
    """The backend has a connector of its own, which keeps KV in the folder `Setup.store`.
    `Setup.model` names the model that the KV belongs to. If the connector takes a size limit, give
    it `Setup.store_blocks`. Needs `tensors`."""
    DTYPE = "dtype"
    """The manager obeys `kv_cache_config.dtype`, which is `float16` or `bfloat16`. With `tensors`,
    the suite checks that KV of either type survives a store, the lower tiers and copies."""
    LAYOUTS = "layouts"
    """When `Setup.other_layout` is true, the backend's tensors have their axes in another order.
    With `tensors`, the suite checks that KV in either order survives a store, the lower tiers and
    copies."""
    RANKS = "ranks"
    """The backend runs `Setup.ranks` tensor-parallel ranks, each with its own share of every slot.
    With `tensors`, the suite checks that each share survives a store, the lower tiers and
    copies."""
    FORK = "fork"
    """The manager can split one request into two, for parallel samples or beams."""
    TREE_DRAFTS = "tree_drafts"
    """The drafts of `propose` may form a tree. The suite does not use trees on models with
    compressed layers. Needs `drafts`."""
    RECURRENT_DRAFTS = "recurrent_drafts"
    """The manager takes drafts on models with recurrent layers too. A step with drafts writes the
    state after each of its positions, each to a page of its own. The suite does not combine this
    with a connector or a store. Needs `drafts` and `recurrent`."""
    WEIGHT_UPDATES = "weight_updates"
    """The manager can be told that the weights have changed, and then serves no KV that the old
    weights computed."""
    REPLICAS = "replicas"
    """Copies of the manager in separate processes give the same answers to the same calls. The
    suite pickles the implementation to start those processes. With a connector, each of
    `Setup.replicas` ranks reports on every transfer."""
    DISAGGREGATED = "disaggregated"
    """The backend can be a prefill server or a decode server. A prefill server keeps the pages of a
    finished request as it does for a connector's save. A decode server loads all but the last token
    of a request asynchronously. So a load may end inside a block, and loads must not starve each
    other (DISAGG-3). Needs `connector`."""
    HOST_TIER = "host_tier"
    """The manager moves evicted pages to host memory, up to `kv_cache_config.host_cache_size`
    bytes. Divide that size by `Setup.block_bytes` for a count of blocks. List the tier's pools in
    the layout, with `tier="host"`. Needs `reuse`."""
    DISK_TIER = "disk_tier"
    """The manager moves evicted pages to disk, up to `kv_cache_config.disk_cache_size` bytes.
    Divide that size by `Setup.block_bytes` for a count of blocks. List the tier's pools in the
    layout, with `tier="disk"`. Needs `reuse`."""
    SUSPEND = "suspend"
    """The manager can swap a live request out to a lower tier, and resume it later. Needs
    `host_tier`."""
    PRIORITIES = "priorities"
    """The manager evicts pages of a lower `Request.priority` first. Needs `reuse`."""
    RESET = "reset"
    """The manager can empty its cache. Needs `reuse`."""
    DRAFTS = "drafts"
    """The manager supports speculative decoding on models without recurrent layers."""
    RUN_AHEAD = "run_ahead"
    """The suite may call `reserve` for the next step before it calls `computed` for this one, as an
    overlapped scheduler does. A request may be released or preempted while its step is pending, and
    is then left out of that step's `computed`. If each step has block tables of its own, `slots`
    answers from those of the oldest pending step."""
    LORA_NAMES = "lora_names"
    """The backend's store tells LoRA adapters apart by name. Tell the backend that LoRA id `n` is
    the adapter called `Setup.lora_name(n)`. Managers that share a store may give one id to
    different adapters. Needs `lora` and `store`."""
    MAX_TOKENS = "max_tokens"
    """The manager is told `Request.max_tokens`, and may take the pages for all those tokens at
    once. The suite counts those pages when it decides whether the live requests fit the pool."""
    SCALES = "scales"
    """The manager takes quantised layers, which have `Layer.scales`. Planes 2 and 3 hold the scales
    of the keys and the values, and every copy and move must carry them along. Needs `tensors` and
    `reuse`."""
    CACHED_PAGES = "cached_pages"
    """The manager lists the pages that it has cached, so that the suite can tell which hits to
    require after an eviction too. Needs `reuse`."""
    GROUP_BLOCK_SIZES = "group_block_sizes"
    """The manager takes layers with a `Layer.tokens_per_block` of their own, which divides the
    manager's. Report that size as `Group.tokens_per_block`. The manager also takes window layers
    whose `Layer.is_cached` is false. A request reads such a layer only from the end of its hit on,
    and the layer must not shorten that hit. Needs `window`."""
    CLOCK = "clock"
    """The manager gives up a connector's offer or transfer that is older than
    `Setup.transfer_timeout`, and calls `cancel` on the connector. Needs `connector`."""
    BYTE_BUDGET = "byte_budget"
    """When `Setup.rank_bytes` is given, the manager sizes its pools from those bytes and not from
    `Setup.blocks`. A slot takes eight bytes for each of `Layer.heads`, in each plane, and
    `Setup.layer_bytes` does that sum. Give each `Pool` its `page_bytes`."""
    DRAFT_CACHE = "draft_cache"
    """The manager takes the layers of a draft model, such as EAGLE or MTP, which have
    `Layer.is_draft`. Their KV at a position depends on the next token too. They may share a group
    with the target model's layers. If your backend wants a token after a request's last, give it
    one that no prompt has. Needs `reuse`."""
    DROP_EXTENDED_TURNS = "drop_extended_turns"
    """The manager obeys `kv_cache_config.block_reuse_config.drop_extended_turns`. A turn then
    releases what was kept for each earlier turn whose tokens are a prefix of its own (RETAIN-1).
    Needs `conversations` and `window`."""
    WINDOW_BRANCH_SNAPSHOTS = "window_branch_snapshots"
    """The manager obeys `kv_cache_config.block_reuse_config.enable_branch_snapshot`. It then keeps
    the window pages and the recurrent state at the point where a prompt departs from the cached
    tokens (RETAIN-2). Needs `policies` and `window`."""
    OFFLOAD_PRIORITY = "offload_priority"
    """The manager obeys `kv_cache_config.cold_tier_offload_min_priority`. An evicted page whose
    priority is below that value is dropped, and not moved to a lower tier (RETAIN-3). Needs
    `priorities` and `host_tier`."""
    RETENTION_RANGES = "retention_ranges"
    """The manager obeys `Request.retention`, which gives ranges of tokens a priority of their own,
    for good or for some seconds (RETAIN-4 to RETAIN-6). Needs `priorities`."""
    DISK_COPIES = "disk_copies"
    """The manager obeys `disk_write_through`, `disk_keep_copy_after_restore` and
    `disk_protected_copy_fraction` in `kv_cache_config`. They keep a copy on disk of a page that is
    also in a higher tier (RETAIN-7, RETAIN-8). Needs `disk_tier`."""
    CONFIG = "config"
    """The backend has its own parser for `llm_args`, which the suite tests (CONFIG-1 to
    CONFIG-11)."""
    CONFIG_1_4 = "config_1_4"
    """The backend's parser also takes those keys of TensorRT-LLM 1.4 that no other capability
    covers. docs/config.md lists them. Needs `config`."""


@dataclass(frozen=True)
class Declaration:
    """What `declare` returns: which backend this is, and what it supports in every setup."""

    name: str
    version: str
    capabilities: Collection[Capability] = ()
    """Members of `Capability`, or their names as strings."""
    block_sizes: Collection[Positive] | None = None
    """The values of `tokens_per_block` that the backend takes. `None` means any."""
    protocol: int = PROTOCOL_VERSION
    """The version of this protocol. Leave it at its default."""
    warnings: Sequence[str] = ()
    """Messages to show with the verdict, such as that this version of the backend is untried."""
    device: str | None = None
    """Where the backend keeps its tensors if `--device` is not given. The report shows it."""
    connector: str | None = None
    """The name of the backend's own connector, if that connector is what the run tests. Only cases
    with a `Setup.store` then run, and managers must be `Transferring`. Needs `store`."""
    has_threads: Truthy = False
    """True if that connector works in the background, so that timing decides in which step a
    transfer ends. A seed cannot reproduce a random case then, so the default run has none."""


@dataclass(frozen=True)
class Traits:
    """The choices that a manager makes where the spec allows several. No trait weakens the check
    that requests read the right KV."""

    publishes: Literal["reserved", "computed", "next_step", "prefilled", "finished"] = "computed"
    """When the blocks of a prompt become reusable by other requests.

    - `"reserved"`: once the step that computes them is reserved.
    - `"computed"`: once that step has run.
    - `"next_step"`: once the request's next step is reserved.
    - `"prefilled"`: once the last chunk of the prompt has run.
    - `"finished"`: once the request has finished.
    """
    reuses_generated: bool = False
    """True if generated tokens become reusable too, at the latest when their request has finished.
    If it is false, no hit may cover them."""
    hit_granularity: Positive = 1
    """With partial reuse, the suite requires hits in steps of this many tokens. With 4, for
    example, a prompt that shares 7 tokens with the cache must hit at least 4."""
    retention: Literal["every_block", "prompt_end", "unspecified"] = "every_block"
    """Which window pages and recurrent states stay reusable, in a manager that does not declare
    `policies`.

    - `"every_block"`: every window page, and the state wherever a prefill step ends on a block
      boundary.
    - `"prompt_end"`: those that are needed to resume at the last block boundary before a prompt's
      end.
    - `"unspecified"`: the suite requires none.
    """
    eviction: Literal["lru", "leaf_lru", "by_use", "unspecified"] = "unspecified"
    """The order in which the manager evicts cached pages.

    - `"lru"`: the prefix that was released longest ago loses its blocks first, from the tail, and
      no more blocks go than are needed.
    - `"leaf_lru"`: the order is the same, but a whole leaf of the prefix tree goes at once.
    - `"by_use"`: as `"leaf_lru"`, but a prefix's age may count from its last lookup or from when it
      was cached, instead of from its release.
    - `"unspecified"`: any order is allowed, and evicting more than is needed gives only an
      advisory.
    """
    keeps_preempted: bool = True
    """True if the pages that only a preempted request held stay reusable."""
    recovers_async_loads: bool = False
    """True if the manager computes a request's tokens when a connector's asynchronous load of them
    fails. The request's next grant tells the suite where it starts again."""
    recovers_sync_loads: bool = False
    """True if the manager computes a request's tokens when a connector's load fails during the
    request's first step. The request's next grant tells the suite where it starts again."""
    sheds_windows: bool = True
    """True if a request gives back the pages that have left its sliding window by the next
    `reserve`. If it is false, a request may hold them until it is released."""
    spare_pages: int = 0
    """How many pages in each group a request may hold beyond those that its tokens need. The suite
    enlarges each case's pool to make up for them."""
    quirks: Sequence[Quirk] = ()
    """The quirks of TensorRT-LLM that the manager shares. `TRTLLM_QUIRKS` has them all."""
    recomputes_in_place: bool = False
    """True if a prompt that consists of whole, cached blocks computes its last token in the cached
    page. Its hit then ends inside a block, even without partial reuse."""
    shares_store: bool = True
    """With `store`: true if other managers find what this manager's connector has saved. It is
    false for a store in the memory of one manager."""
    store_granularity: int = 1
    """With `store`: the suite requires hits in the store in steps that are a multiple of this many
    tokens and of the block size. With 0, it requires no hit there."""
    counters: Sequence[str] | None = None
    """With `stats`: the names of the fields of `Stats` that the manager keeps, such as
    `queried_tokens`, `hit_tokens` and `new_hit_tokens`. `None` means all the fields that count
    blocks and snapshots."""
    announces_copies: bool = False
    """With `events`: true if a block that is cached in two pages is announced twice and removed
    twice, so that a router has to count the copies."""
    publishes_past_forks: bool = True
    """True if the manager caches a prompt even when that prompt's own hit was cut short because
    window pages were missing. If it is false, the suite requires no later hit on what such a prompt
    computed."""
    hits_inside_media: bool = True
    """True if a hit can end inside a media item. If it is false, the suite requires no such hit."""
    recomputed_blocks: int = 0
    """How many blocks at the end of a matching prefix the manager may compute again instead of
    reusing them. Declare it if a draft model needs the hidden states of those blocks."""
    clears_states: bool = False
    """True if the manager zeroes the recurrent state's page for a step that starts at position 0.
    It does so with a `Copy` whose source is `None`, or in its own tensors. If it is false, the
    suite takes it that the model ignores what that page holds."""
    updates_under_transfers: bool = False
    """True if `update_weights` may be called while a load or a save is under way, or before a
    loaded request has been granted a step. The manager must treat the KV of such a load as
    outdated."""
    has_pages: bool = True
    """False for a manager without shared pages, in which each request owns its KV and a hit is a
    copy. The suite then expects no page to be shared, and does not count a request's pages.

    Such a manager declares `tensors`. It makes up a slot number for each request and position, and
    puts the count of those numbers in `Pool.reserved`. `Pool.pages` and `usage` count the entries
    of its cache. It may lose any entry while `usage` shows none free.
    """
    token_limit: Annotated[int, AtLeast(2**19)] = 2**31
    """The lowest token id that has a special meaning to the manager, such as a media placeholder.
    The manager must take a prompt with such ids, but need not reuse it. The limit is at least
    `2**19`."""
    makes_room: bool = False
    """True if the manager preempts or swaps out requests by itself when memory runs short. Some
    cases then give it more work than fits at once, and it must finish all of it (PAGE-7)."""


@dataclass(frozen=True)
class Pool:
    """A numbered range of pages. Page `p` has the slots from `p * slots_per_page` on."""

    pages: int
    """How many pages requests can use."""
    slots_per_page: Positive
    reserved: int = 0
    """How many further page numbers exist that are never handed out or counted, such as a null
    block."""
    tier: Literal["device", "host", "disk"] = "device"
    page_bytes: int = 0
    """The bytes that one page takes on one rank, padding included. The suite reads it only when
    `Setup.rank_bytes` is given."""


@dataclass(frozen=True)
class Group:
    """Layers of one kind that share a block table."""

    layers: Sequence[int]
    """Indices into `Setup.layers`."""
    pool: int = 0
    """An index into `Layout.pools`."""
    ring: Truthy = False
    """True if new positions overwrite old ones, so that a step must read before it writes."""
    tokens_per_block: int = 0
    """The group's block size if its layers have one of their own, and otherwise 0."""


@dataclass(frozen=True)
class Layout:
    """What `layout` returns: how one manager arranges its memory, and which traits it has."""

    tokens_per_block: int
    pools: Sequence[Pool]
    groups: Sequence[Group]
    traits: Traits = field(default_factory=Traits)
