"""Settings that bear on each other."""

from typing import Any

from kvconform.cases.llm_args.parser import Parser, Settings
from kvconform.cases.llm_args.surroundings import CACHE, CONNECTOR, DISK, MOONCAKE, around

_POLICY = f"{CACHE}.block_reuse_config.policy"
_REWIND = f"{CACHE}.block_reuse_config.swa_endpoint_rewind_tokens"
_REUSE = f"{CACHE}.enable_block_reuse"
_V2 = f"{CACHE}.use_kv_cache_manager_v2"
_DTYPE = f"{CACHE}.dtype"
_OLD_INTERVAL = f"{CACHE}.mamba_state_cache_interval"
_SNAPSHOTS = f"{CACHE}.mamba_state_config"
_INTERVAL = f"{_SNAPSHOTS}.periodic_snapshot_interval"
_FROM_START = f"{_SNAPSHOTS}.additional_snapshot_offsets_from_start"
_FROM_END = f"{_SNAPSHOTS}.additional_snapshot_offsets_from_end"
_BRANCH = f"{_SNAPSHOTS}.enable_branch_snapshot"
_NEW_BRANCH = f"{CACHE}.block_reuse_config.enable_branch_snapshot"
_LEAST_OFFLOADED = f"{CACHE}.cold_tier_offload_min_priority"
_EVENTS = f"{CACHE}.kv_events_config"
_OLD_LEAST_OFFLOADED = f"{CACHE}.secondary_offload_min_priority"
_COLD_STATES = f"{_SNAPSHOTS}.cold_tier_states_per_request"
_THREADS = f"{CACHE}.disk_io_threads"
_DISK_OPTIONS: dict[str, Settings] = {
    "disk_io_threads": {**DISK, _THREADS: 1},
    "disk_keep_copy_after_restore": {**DISK, f"{CACHE}.disk_keep_copy_after_restore": True},
    "disk_protected_copy_fraction": {**DISK, f"{CACHE}.disk_protected_copy_fraction": 0.5},
    "disk_write_through": {**DISK, _THREADS: 1, f"{CACHE}.disk_write_through": True},
}
_POOL = around(f"{MOONCAKE}.role")
_BY_MODULE = around(f"{CONNECTOR}.connector")
_NO_STAGING = {**_POOL, f"{MOONCAKE}.stage_through_host": False}

CONFLICTS: dict[str, tuple[Settings, Settings]] = {
    "null-cache-section": ({}, {CACHE: None}),
    "rewind-needs-all-reusable": ({_REWIND: 8}, {_POLICY: "per_request"}),
    "rewind-needs-reuse": ({_REWIND: 8}, {_REUSE: False}),
    "rewind-needs-v2": ({_REWIND: 8, _V2: "auto"}, {_V2: False}),
    "ratios-sum-to-one": (
        {f"{CACHE}.pool_ratio": [0.5, 0.5000005]},
        {f"{CACHE}.pool_ratio": [0.5, 0.500005]},
    ),
    "mla-excludes-rebalance": (
        {_DTYPE: "fp8_ds_mla"},
        {f"{CACHE}.enable_kv_pool_rebalance": True},
    ),
    "alias-excludes-new-name": ({_OLD_INTERVAL: 256}, {_INTERVAL: 256}),
    "disk-needs-a-path": (DISK, {f"{CACHE}.disk_cache_path": None}),
    "disk-path-must-exist": (DISK, {f"{CACHE}.disk_cache_path": "no/such/directory"}),
    "start-offsets-need-v2": ({_FROM_START: [8], _V2: "auto"}, {_V2: False}),
    "end-offsets-need-v2": ({_FROM_END: [0], _V2: "auto"}, {_V2: False}),
    "branch-snapshots-need-v2": ({_BRANCH: True, _V2: "auto"}, {_V2: False}),
    "drop_extended_turns-needs-conversations": (
        {_POLICY: "per_conversation", f"{CACHE}.block_reuse_config.drop_extended_turns": True},
        {_POLICY: "per_request"},
    ),
    "block_reuse_config.enable_branch_snapshot-needs-reuse": ({_NEW_BRANCH: True}, {_REUSE: False}),
    "block_reuse_config.enable_branch_snapshot-agrees-with-its-alias": (
        {_NEW_BRANCH: True, _BRANCH: True},
        {_NEW_BRANCH: False},
    ),
    "cold_tier_offload_min_priority-agrees-with-its-alias": (
        {_LEAST_OFFLOADED: 40, _OLD_LEAST_OFFLOADED: 40},
        {_LEAST_OFFLOADED: 41},
    ),
    "block_reuse_config.enable_branch_snapshot-needs-v2": (
        {_NEW_BRANCH: True, _V2: "auto"},
        {_V2: False},
    ),
    **{
        f"{name}-needs-a-disk": (given, {f"{CACHE}.disk_cache_size": 0})
        for name, given in _DISK_OPTIONS.items()
    },
    **{f"{name}-needs-v2": (given, {_V2: False}) for name, given in _DISK_OPTIONS.items()},
    "disk_write_through-needs-threads": (_DISK_OPTIONS["disk_write_through"], {_THREADS: 0}),
    "mixed_precision-needs-a-token": (
        {_DTYPE: "mixed_nvfp4_fp8", f"{CACHE}.mixed_precision_first_n": 0},
        {f"{CACHE}.mixed_precision_last_n": 0},
    ),
    "cold_tier_states_per_request-is-strict": ({_COLD_STATES: 2}, {_COLD_STATES: "2"}),
    "start-offsets-are-strict": ({_FROM_START: [8]}, {_FROM_START: ["8"]}),
    "end-offsets-are-strict": ({_FROM_END: [1]}, {_FROM_END: [True]}),
    **{f"needs-{path.rpartition('.')[2]}": (_BY_MODULE, {path: None}) for path in _BY_MODULE},
    "pool-needs-mooncake": (_POOL, {f"{CONNECTOR}.connector": "lmcache"}),
    "segment-units-are-binary": (_POOL, {f"{MOONCAKE}.segment_size": "16GB"}),
}
"""Settings that are accepted, and a change that gets them refused."""

DERIVATIONS: dict[str, tuple[Settings, Settings]] = {
    "alias": ({_OLD_INTERVAL: 256}, {_INTERVAL: 256}),
    "conversations-have-no-interval": (
        {_POLICY: "per_conversation", _INTERVAL: 256, _FROM_END: [0], _BRANCH: True},
        {_INTERVAL: 0, _FROM_END: [0], _BRANCH: True},
    ),
    "conversations-drop-the-alias": (
        {_POLICY: "per_conversation", _OLD_INTERVAL: 256},
        {_INTERVAL: 0},
    ),
    "cold_tier_offload_min_priority-from-its-alias": (
        {_OLD_LEAST_OFFLOADED: 40},
        {_LEAST_OFFLOADED: 40},
    ),
    "block_reuse_config.enable_branch_snapshot-from-its-alias": (
        {_BRANCH: True},
        {_NEW_BRANCH: True},
    ),
    "dtype-in-lower-case": ({_DTYPE: "FP8"}, {_DTYPE: "fp8"}),
    "publisher-on": ({f"{_EVENTS}.enable_kv_cache_events": True}, {f"{_EVENTS}.publisher": "zmq"}),
    "publisher-off": ({_EVENTS: {}}, {f"{_EVENTS}.publisher": "null"}),
    "preset-fills-only-gaps": (
        {f"{CONNECTOR}.connector": "kvbm", f"{CONNECTOR}.connector_worker_class": "Mine"},
        {
            f"{CONNECTOR}.connector_module": "kvbm.trtllm_integration.connector",
            f"{CONNECTOR}.connector_worker_class": "Mine",
        },
    ),
    "staging-stays-on": (_NO_STAGING, {f"{MOONCAKE}.stage_through_host": True}),
}
"""Settings, and the values that a parser must derive from them."""

WARNINGS: dict[str, Settings] = {
    "alias": {_OLD_INTERVAL: 256},
    "conversations-have-no-interval": {_POLICY: "per_conversation", _INTERVAL: 256},
    "alias-of-cold_tier_offload_min_priority": {_OLD_LEAST_OFFLOADED: 40},
    "alias-of-block_reuse_config.enable_branch_snapshot": {_BRANCH: True},
    "plain-dtype": {_DTYPE: "float16"},
    "staging-stays-on": _NO_STAGING,
    "batch-above-token-budget": {"max_batch_size": 64, "max_num_tokens": 32},
}
"""Settings for which TensorRT-LLM gives a warning."""

IDLE: dict[str, dict[str, Any]] = {
    "max_num_turns": {_POLICY: "per_request", f"{CACHE}.block_reuse_config.max_num_turns": 2},
    "policy": {_POLICY: "per_conversation", _REUSE: False},
    "sink_token_length": {f"{CACHE}.sink_token_length": 4},
    "avg_seq_len": {f"{CACHE}.avg_seq_len": 512, f"{CACHE}.pool_ratio": [1.0]},
    "disk_keep_copy_after_restore": {
        **_DISK_OPTIONS["disk_keep_copy_after_restore"],
        _REUSE: False,
    },
    "disk_protected_copy_fraction": {**_DISK_OPTIONS["disk_protected_copy_fraction"]},
}
"""For each key, settings that leave it without effect."""


def rule_is_enforced(valid: Settings, change: Settings, parser: Parser) -> None:
    parser.expect_values("CONFIG-8", valid, {})
    parser.expect_refusal("CONFIG-8", {**valid, **change})


def value_is_derived(given: Settings, expected: Settings, parser: Parser) -> None:
    parser.expect_values("CONFIG-9", given, expected)


def upstream_warning_is_given(given: Settings, parser: Parser) -> None:
    parser.expect_warning("CONFIG-10", given)


def idle_setting_is_named(name: str, given: Settings, parser: Parser) -> None:
    parser.expect_warning("CONFIG-11", given, naming=name)
