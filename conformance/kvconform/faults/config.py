"""Parsers that depart from the manifest."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

from kvconform.adapters.kvref import Manager, kvconform_implementation
from kvconform.faults.registry import PLAIN, Fault, Parse, add_fault
from kvconform.protocol import Parsed
from kvref.config.rules import MIXED_DTYPES

_sound = kvconform_implementation.parse
_FIELD = "field_follows_the_manifest[kv_cache_config.{}]"
_KEYS_OF_1_4 = """
    block_reuse_config.drop_extended_turns block_reuse_config.enable_branch_snapshot
    cold_tier_offload_min_priority disk_io_threads disk_keep_copy_after_restore
    disk_protected_copy_fraction disk_write_through host_cache_bind_to_gpu_numa_node
    kv_pool_rebalance_config mamba_state_config.cold_tier_states_per_request
    mixed_precision_first_n mixed_precision_last_n
"""


def _fault(clause: str, case: str) -> Callable[[Parse], Parse]:
    def register(parse: Parse) -> Parse:
        name = parse.__name__.replace("_", "-")
        add_fault(Fault(name, parse.__doc__ or "", None, clause, case, Manager, PLAIN, parse))
        return parse

    return register


def _cache(llm_args: dict[str, Any]) -> dict[str, Any]:
    cache = llm_args.setdefault("kv_cache_config", {})
    return cache if isinstance(cache, dict) else {}


def _without_advice(llm_args: dict[str, Any]) -> Parsed:
    try:
        return _sound(llm_args)
    except ValueError:
        raise ValueError("Extra inputs are not permitted") from None


@_fault("CONFIG-1", _FIELD.format("tokens_per_block"))
def default_block_is_128(llm_args: dict[str, Any]) -> Parsed:
    """A block has 128 tokens unless the file says otherwise."""
    _cache(llm_args).setdefault("tokens_per_block", 128)
    return _sound(llm_args)


@_fault("CONFIG-2", _FIELD.format("enable_block_reuse"))
def false_counts_as_unset(llm_args: dict[str, Any]) -> Parsed:
    """A cache setting that is false or 0 falls back to its default."""
    cache = {key: value for key, value in _cache(llm_args).items() if value != 0}
    return _sound({**llm_args, "kv_cache_config": cache})


@_fault("CONFIG-2", _FIELD.format("disk_write_through"))
def newer_settings_are_ignored(llm_args: dict[str, Any]) -> Parsed:
    """The keys and dtypes that are newer than TensorRT-LLM 1.4.0rc1 are dropped unread."""
    cache = _cache(llm_args)
    for path in _KEYS_OF_1_4.split():
        section, _, key = path.rpartition(".")
        owner = cache.get(section) if section else cache
        if isinstance(owner, dict):
            owner.pop(key, None)
    if cache.get("dtype") in MIXED_DTYPES:
        del cache["dtype"]
    return _sound(llm_args)


@_fault("CONFIG-3", _FIELD.format("free_gpu_memory_fraction"))
def fraction_is_clamped(llm_args: dict[str, Any]) -> Parsed:
    """A memory fraction above 1 becomes 1."""
    if isinstance(fraction := _cache(llm_args).get("free_gpu_memory_fraction"), float):
        _cache(llm_args)["free_gpu_memory_fraction"] = min(fraction, 1.0)
    return _sound(llm_args)


@_fault("CONFIG-4", "added_bound_is_checked[kv_cache_config.tokens_per_block]")
def empty_block_is_accepted(llm_args: dict[str, Any]) -> Parsed:
    """A block size of 0 gets through."""
    if _cache(llm_args).get("tokens_per_block") == 0:
        del _cache(llm_args)["tokens_per_block"]
    return _sound(llm_args)


@_fault("CONFIG-5", "stray_key_is_refused[kv_cache_config]")
def retired_key_is_ignored(llm_args: dict[str, Any]) -> Parsed:
    """The flat `block_reuse_policy` is dropped without a word."""
    _cache(llm_args).pop("block_reuse_policy", None)
    return _sound(llm_args)


@_fault(
    "CONFIG-6",
    "former_name_leads_to_the_new[kv_cache_config.block_reuse_config.block_reuse_policy]",
)
def rename_is_not_explained(llm_args: dict[str, Any]) -> Parsed:
    """Every refusal has the same bare message."""
    return _without_advice(llm_args)


@_fault("CONFIG-7", "misspelt_key_leads_to_the_nearest")
def typo_is_not_explained(llm_args: dict[str, Any]) -> Parsed:
    """Only refusals within `block_reuse_config` say what to write."""
    is_explained = "block_reuse_config" in _cache(llm_args)
    return _sound(llm_args) if is_explained else _without_advice(llm_args)


@_fault("CONFIG-8", "rule_is_enforced[alias-excludes-new-name]")
def equal_alias_is_forgiven(llm_args: dict[str, Any]) -> Parsed:
    """`mamba_state_cache_interval` may be given beside its new name if the two agree."""
    cache = _cache(llm_args)
    alias = {"periodic_snapshot_interval": cache.get("mamba_state_cache_interval")}
    if cache.get("mamba_state_config") == alias:
        cache.pop("mamba_state_cache_interval", None)
    return _sound(llm_args)


@_fault("CONFIG-9", "value_is_derived[alias]")
def alias_is_not_copied(llm_args: dict[str, Any]) -> Parsed:
    """`mamba_state_cache_interval` warns, and sets nothing."""
    warnings = _sound(llm_args).warnings
    _cache(llm_args).pop("mamba_state_cache_interval", None)
    return replace(_sound(llm_args), warnings=warnings)


@_fault("CONFIG-9", "value_is_derived[cold_tier_offload_min_priority-from-its-alias]")
def newer_names_stay_unset(llm_args: dict[str, Any]) -> Parsed:
    """The two keys that TensorRT-LLM 1.4 renamed are not copied to their new names."""
    parsed = _sound(llm_args)
    given = _cache(llm_args)
    values: Any = deepcopy(parsed.values)
    cache = values["kv_cache_config"]
    if "cold_tier_offload_min_priority" not in given:
        cache["cold_tier_offload_min_priority"] = None
    if "enable_branch_snapshot" not in given.get("block_reuse_config", {}):
        cache["block_reuse_config"]["enable_branch_snapshot"] = False
    return replace(parsed, values=values)


@_fault("CONFIG-10", "upstream_warning_is_given[alias]")
def parser_never_warns(llm_args: dict[str, Any]) -> Parsed:
    """Warnings are lost."""
    return replace(_sound(llm_args), warnings=())


@_fault("CONFIG-11", "idle_setting_is_named[max_num_turns]")
def idle_settings_pass_in_silence(llm_args: dict[str, Any]) -> Parsed:
    """Only TensorRT-LLM's warnings are given, and none for a setting that has no effect."""
    parsed = _sound(llm_args)
    return replace(parsed, warnings=[text for text in parsed.warnings if "no effect" not in text])
