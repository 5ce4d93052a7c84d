"""The `config` profile. Expected values come from the committed manifest and the spec."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kvconform.cases.llm_args import fields, keys, rules
from kvconform.cases.llm_args.parser import ParserCase
from kvconform.llm_args.manifest import Row, golden
from kvconform.protocol import Capability
from kvconform.sim.case import Case
from kvconform.sim.presets import take_config

_NEWER_KEYS = {
    "drop_extended_turns": Capability.DROP_EXTENDED_TURNS,
    "block_reuse_config.enable_branch_snapshot": Capability.WINDOW_BRANCH_SNAPSHOTS,
    "cold_tier_offload_min_priority": Capability.OFFLOAD_PRIORITY,
    "disk_io_threads": Capability.DISK_COPIES,
    "disk_keep_copy_after_restore": Capability.DISK_COPIES,
    "disk_protected_copy_fraction": Capability.DISK_COPIES,
    "disk_write_through": Capability.DISK_COPIES,
    "cold_tier_states_per_request": Capability.CONFIG_1_4,
    "host_cache_bind_to_gpu_numa_node": Capability.CONFIG_1_4,
    "kv_pool_rebalance_config": Capability.CONFIG_1_4,
    "mixed_nvfp4": Capability.CONFIG_1_4,
    "mixed_precision": Capability.CONFIG_1_4,
}
"""A parser of an older release lacks these keys and values. A case whose id names one needs its
capability."""


def config_cases() -> Iterator[Case]:
    manifest = golden()
    rows = [row for row in manifest.fields if not row.path.startswith("cp_config.")]
    paths = {row.path for row in rows}
    for row in rows:
        for label, part in _by_release(row):
            yield _case(fields.field_follows_the_manifest, label, (1, 2, 3), part)
        if row.added_bounds:
            yield _case(fields.added_bound_is_checked, row.path, (4,), row)
        for former in (name for name in row.former_names if name not in paths):
            clause = 6 if former == keys.NESTED_POLICY else 7
            yield _case(keys.former_name_leads_to_the_new, former, (clause,), former, row, clause)
    for section in manifest.sections:
        if not section.accepts_unknown_keys:
            arguments = (section.path, section.retired_keys)
            yield _case(keys.stray_key_is_refused, section.path or "root", (5,), *arguments)
    yield _case(keys.misspelt_key_leads_to_the_nearest, "", (7,))
    for name, pair in rules.CONFLICTS.items():
        yield _case(rules.rule_is_enforced, name, (8,), *pair)
    for name, pair in rules.DERIVATIONS.items():
        yield _case(rules.value_is_derived, name, (9,), *pair)
    for name, given in rules.WARNINGS.items():
        yield _case(rules.upstream_warning_is_given, name, (10,), given)
    for name, given in rules.IDLE.items():
        yield _case(rules.idle_setting_is_named, name, (11,), name, given)


def _by_release(row: Row) -> Iterator[tuple[str, Row]]:
    """Yield the row with its label. Older parsers refuse the mixed dtypes, so those get a case of
    their own."""
    mixed = [value for value in row.allowed_values if str(value).startswith("mixed_nvfp4")]
    older = [value for value in row.allowed_values if value not in mixed]
    yield row.path, row.model_copy(update={"allowed_values": older})
    if mixed:
        yield f"{row.path}=mixed_nvfp4", row.model_copy(update={"allowed_values": mixed})


def _case(script: Callable[..., None], label: str, clauses: tuple[int, ...], *given: Any) -> Case:
    return ParserCase(
        script.__name__ + (f"[{label}]" if label else ""),
        tuple(f"CONFIG-{number}" for number in clauses),
        take_config({"block": 4}),
        partial(script, *given),
        frozenset({Capability.CONFIG, *(_NEWER_KEYS[key] for key in _NEWER_KEYS if key in label)}),
    )
