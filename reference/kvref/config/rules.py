"""The rules that one field's type cannot express. Paths are relative to the section."""

import os
from collections.abc import Iterable

from pydantic import BaseModel

from kvref.config.conditions import (
    Computed,
    Condition,
    Given,
    Rule,
    error,
    in_use,
    none_of,
    one_of,
    warning,
)
from kvref.config.presets import PRESETS, Preset
from kvref.config.renames import BRANCH_ALIAS, INTERVAL_ALIAS, OFFLOAD_ALIAS

DEFAULT_BATCH_SIZE = 2048
DEFAULT_STEP_TOKENS = 8192
MIXED_DTYPES = ("mixed_nvfp4_fp8", "mixed_nvfp4_float16", "mixed_nvfp4_bfloat16")
NEEDS_V2 = "needs the V2 manager. Set use_kv_cache_manager_v2 to true."
BRANCH = "block_reuse_config.enable_branch_snapshot"

_OLD_BRANCH = "mamba_state_config.enable_branch_snapshot"
_POLICY = "block_reuse_config.policy"
_REWIND = "block_reuse_config.swa_endpoint_rewind_tokens"
_ALIAS = "mamba_state_cache_interval"
_INTERVAL = "mamba_state_config.periodic_snapshot_interval"
_EXTRA_SNAPSHOTS = (
    "mamba_state_config.additional_snapshot_offsets_from_start",
    "mamba_state_config.additional_snapshot_offsets_from_end",
    _OLD_BRANCH,
)
_V1 = one_of("use_kv_cache_manager_v2", False)
_NO_REUSE = one_of("enable_block_reuse", False)
_NO_DISK = one_of("disk_cache_size", None, 0)
_DISK_COPIES = ("disk_keep_copy_after_restore", "disk_write_through")
_COPIES_ARE_LIMITED = none_of("disk_protected_copy_fraction", 1.0)
_DISK_OPTIONS = (in_use("disk_io_threads"), *map(in_use, _DISK_COPIES), _COPIES_ARE_LIMITED)
_MIXED_LENGTHS = ("mixed_precision_first_n", "mixed_precision_last_n")
_MOONCAKE = PRESETS["mooncake-store"].connector_module


def _no_effect_if_used(paths: Iterable[str], unless: str, *when: Condition) -> list[Rule]:
    """Return a "no effect" warning for each setting, for when it is in use and `when` holds."""
    return [_no_effect(path, unless, in_use(path), *when) for path in paths]


def _no_effect(path: str, unless: str, *when: Condition) -> Rule:
    return warning(path, f"has no effect unless {unless}.", *when)


def _departs_from_defaults(section: BaseModel) -> bool:
    fields = type(section).model_fields
    return any(value != fields[name].default for name, value in section)


BLOCK_REUSE: tuple[Rule, ...] = (
    error(
        "swa_endpoint_rewind_tokens",
        "works only under policy all_reusable. Set it to 0, or change the policy.",
        in_use("swa_endpoint_rewind_tokens"),
        none_of("policy", "all_reusable"),
    ),
    error(
        "drop_extended_turns",
        "works only under policy per_conversation. Set that policy, or set this to false.",
        in_use("drop_extended_turns"),
        none_of("policy", "per_conversation"),
    ),
    _no_effect(
        "max_num_turns",
        "policy is per_conversation",
        Given("max_num_turns"),
        none_of("policy", "per_conversation"),
    ),
)

_CACHE_ERRORS = (
    error(
        "pool_ratio",
        "the entries must sum to 1, within 1e-6. Divide each by their sum.",
        Computed(("pool_ratio",), lambda ratios: ratios and abs(sum(ratios) - 1) > 1e-6),
    ),
    error(
        "enable_kv_pool_rebalance",
        "cannot be combined with dtype fp8_ds_mla. Set it to false, or change the dtype.",
        in_use("enable_kv_pool_rebalance"),
        one_of("dtype", "fp8_ds_mla"),
    ),
    error(
        _ALIAS,
        f"is given together with its new name, {_INTERVAL}. Keep one of them.",
        none_of(_ALIAS, None),
        Given(_INTERVAL),
    ),
    error(
        _REWIND,
        "needs block reuse. Set it to 0, or set enable_block_reuse to true.",
        in_use(_REWIND),
        _NO_REUSE,
    ),
    error(
        BRANCH,
        "needs block reuse. Set it to false, or set enable_block_reuse to true.",
        in_use(BRANCH),
        _NO_REUSE,
    ),
    error(
        BRANCH,
        f"is false, but its alias {_OLD_BRANCH} is true. Give both the same value.",
        Given(BRANCH),
        one_of(BRANCH, False),
        in_use(_OLD_BRANCH),
        # Without reuse the alias is not copied, so a dump of valid settings has just this pair.
        in_use("enable_block_reuse"),
    ),
    error(
        "secondary_offload_min_priority",
        "differs from its new name, cold_tier_offload_min_priority. Give both the same value.",
        Computed(
            ("secondary_offload_min_priority", "cold_tier_offload_min_priority"),
            lambda old, new: None not in (old, new) and old != new,
        ),
    ),
    error(
        "disk_cache_size",
        "needs disk_cache_path. Set that to an existing directory.",
        in_use("disk_cache_size"),
        one_of("disk_cache_path", None, ""),
    ),
    error(
        "disk_cache_path",
        "{value} is not a directory on this host. Create it, or correct the path.",
        in_use("disk_cache_size"),
        # Unlike Path.is_dir, this never raises.
        Computed(("disk_cache_path",), lambda path: path and not os.path.isdir(path)),  # noqa: PTH112
        reads_host=True,
    ),
    *(
        error(
            option.path,
            "needs a disk tier. Set disk_cache_size and disk_cache_path.",
            option,
            _NO_DISK,
        )
        for option in _DISK_OPTIONS
    ),
    error(
        "disk_write_through",
        "needs disk_io_threads above 0.",
        in_use("disk_write_through"),
        one_of("disk_io_threads", 0),
    ),
    error(
        "dtype",
        "a mixed type needs mixed_precision_first_n or mixed_precision_last_n above 0.",
        one_of("dtype", *MIXED_DTYPES),
        *(one_of(name, 0) for name in _MIXED_LENGTHS),
    ),
    error("dtype", f"a mixed type {NEEDS_V2}", one_of("dtype", *MIXED_DTYPES), _V1),
    *(error(path, NEEDS_V2, in_use(path), _V1) for path in (_REWIND, BRANCH, *_EXTRA_SNAPSHOTS)),
    *(error(option.path, NEEDS_V2, option, _V1) for option in _DISK_OPTIONS),
)

_CACHE_WARNINGS = (
    warning(
        "dtype",
        "upstream has no quantization mode for this type. Write auto, fp8, fp8_ds_mla or nvfp4.",
        one_of("dtype", "float16", "bfloat16", "float32", "int64", "int32", "int8", "bool"),
    ),
    *(
        warning(
            path,
            "is set to 0 under policy per_conversation. Use "
            "mamba_state_config.additional_snapshot_offsets_from_end: [0] to keep each turn.",
            in_use(path),
            one_of(_POLICY, "per_conversation"),
        )
        for path in (_INTERVAL, _ALIAS)
    ),
    warning(
        "tokens_per_block",
        "upstream's kernels expect a power of two. Write one, such as 32.",
        Computed(("tokens_per_block",), lambda size: size & (size - 1)),
    ),
    _no_effect(_POLICY, "enable_block_reuse is true", none_of(_POLICY, "all_reusable"), _NO_REUSE),
    _no_effect(_POLICY, "use_kv_cache_manager_v2 is true", none_of(_POLICY, "all_reusable"), _V1),
    *_no_effect_if_used(
        (_INTERVAL, _ALIAS, *_EXTRA_SNAPSHOTS), "enable_block_reuse is true", _NO_REUSE
    ),
    *_no_effect_if_used(
        (
            "disk_cache_size",
            "host_cache_bind_to_gpu_numa_node",
            "kv_events_config.enable_kv_cache_events",
        ),
        "use_kv_cache_manager_v2 is true",
        _V1,
    ),
    *_no_effect_if_used(
        ("disk_cache_path", "disk_prefetch_num_reqs"), "disk_cache_size is above 0", _NO_DISK
    ),
    *_no_effect_if_used(_DISK_COPIES, "enable_block_reuse is true", _NO_REUSE),
    _no_effect(
        "disk_protected_copy_fraction",
        "disk_keep_copy_after_restore or disk_write_through is true",
        _COPIES_ARE_LIMITED,
        *(one_of(name, False) for name in _DISK_COPIES),
    ),
    *_no_effect_if_used(
        ("mamba_state_config.cold_tier_states_per_request",),
        "enable_block_reuse is true",
        _NO_REUSE,
    ),
    *(
        _no_effect(
            name, "dtype is a mixed type", none_of(name, 256), none_of("dtype", *MIXED_DTYPES)
        )
        for name in _MIXED_LENGTHS
    ),
    _no_effect(
        "kv_pool_rebalance_config",
        "enable_kv_pool_rebalance is true",
        Computed(("kv_pool_rebalance_config",), _departs_from_defaults),
        one_of("enable_kv_pool_rebalance", False),
    ),
    *_no_effect_if_used(("avg_seq_len",), "pool_ratio is null", in_use("pool_ratio")),
    *_no_effect_if_used(
        ("mamba_ssm_stochastic_rounding",),
        "mamba_ssm_cache_dtype is float16",
        none_of("mamba_ssm_cache_dtype", "auto", "float16"),
    ),
    _no_effect(
        "mamba_ssm_philox_rounds",
        "mamba_ssm_stochastic_rounding is true",
        none_of("mamba_ssm_philox_rounds", 10),
        one_of("mamba_ssm_stochastic_rounding", False),
    ),
)

CACHE = (*_CACHE_ERRORS, *_CACHE_WARNINGS)

CACHE_DEPRECATIONS = (
    warning(_ALIAS, INTERVAL_ALIAS.advice(), none_of(_ALIAS, None)),
    warning(
        "secondary_offload_min_priority",
        OFFLOAD_ALIAS.advice(),
        none_of("secondary_offload_min_priority", None),
    ),
    warning(_OLD_BRANCH, BRANCH_ALIAS.advice(), in_use(_OLD_BRANCH), in_use("enable_block_reuse")),
    # Without reuse the new name is refused, so moving the value there would be bad advice.
    warning(
        _OLD_BRANCH,
        f"this is a deprecated alias of {BRANCH}, which needs block reuse.",
        in_use(_OLD_BRANCH),
        _NO_REUSE,
    ),
    warning(
        "sink_token_length", "is deprecated and has no effect.", none_of("sink_token_length", None)
    ),
)

EVENTS = (
    _no_effect(
        "publisher",
        "enable_kv_cache_events is true",
        one_of("publisher", "zmq"),
        one_of("enable_kv_cache_events", False),
    ),
)

MOONCAKE: tuple[Rule, ...] = (
    warning(
        "stage_through_host",
        "false is not supported and becomes true.",
        one_of("stage_through_host", False),
    ),
)

CONNECTOR = (
    *(
        error(
            name,
            "is missing. Give it, or name a preset in connector.",
            one_of(name, None),
            one_of("connector", None),
        )
        for name in Preset._fields
    ),
    error(
        "mooncake_store",
        "is only for the Mooncake connector. Set connector to mooncake-store.",
        none_of("mooncake_store", None),
        one_of("connector_module", None),
        none_of("connector", "mooncake-store"),
    ),
    error(
        "mooncake_store",
        "is only for the Mooncake connector, but connector_module names another.",
        none_of("mooncake_store", None),
        none_of("connector_module", None, _MOONCAKE),
    ),
)

_HELIX = one_of("cp_config.cp_type", "HELIX")

TOP_LEVEL: tuple[Rule, ...] = (
    warning(
        "max_batch_size",
        f"(default {DEFAULT_BATCH_SIZE}) is above max_num_tokens, so no step can fill a batch. "
        "Lower it, or raise max_num_tokens.",
        Computed(
            ("max_batch_size", "max_num_tokens"),
            lambda size, tokens: (size or DEFAULT_BATCH_SIZE) > (tokens or DEFAULT_STEP_TOKENS),
        ),
    ),
    error(
        "cp_config.tokens_per_block",
        "under HELIX it must equal kv_cache_config.tokens_per_block. Give both the same value.",
        _HELIX,
        Computed(
            ("cp_config.tokens_per_block", "kv_cache_config.tokens_per_block"),
            lambda given, cache: given not in (None, cache),
        ),
    ),
    warning(
        "cp_config.cp_type",
        "the V2 manager will not start with HELIX and block reuse. "
        "Set kv_cache_config.enable_block_reuse to false.",
        _HELIX,
        in_use("kv_cache_config.enable_block_reuse"),
        one_of("kv_cache_config.use_kv_cache_manager_v2", True),
    ),
)
