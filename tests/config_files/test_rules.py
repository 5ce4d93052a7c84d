"""Settings that TensorRT-LLM's source refuses together, each beside settings that it takes."""

import json

import pytest

from kvconform.cases.llm_args.parser import nested
from kvconform.llm_args.operator.models import ServerArgs
from kvconform.llm_args.operator.rules import DEPRECATIONS

RELEASE = ("--release", "1.4.0rc6")

V1 = {"use_kv_cache_manager_v2": False}
BRANCH = "block_reuse_config.enable_branch_snapshot"
OLD_BRANCH = "mamba_state_config.enable_branch_snapshot"
COLD_STATES = "mamba_state_config.cold_tier_states_per_request"
DISK = {"disk_cache_size": 1, "disk_cache_path": "."}
DONOR = {"remote_cache_config.directory": "d", "remote_cache_config.donor.size": 1 << 30}
LEVEL = {"remote_cache_config.level.size": 1}
TRANSPORT = "remote_cache_config.transport"
DISK_OPTIONS = [
    {"disk_io_threads": 1},
    {"disk_keep_copy_after_restore": True},
    {"disk_write_through": True, "disk_io_threads": 1},
    {"disk_protected_copy_fraction": 0.5},
]

CACHE_CONFLICTS = [
    ({BRANCH: True}, {"enable_block_reuse": False}),
    ({BRANCH: True, "use_kv_cache_manager_v2": "auto"}, V1),
    ({OLD_BRANCH: True, BRANCH: True}, {BRANCH: False}),
    ({OLD_BRANCH: True, "enable_block_reuse": False}, {BRANCH: True}),
    ({OLD_BRANCH: True, "enable_block_reuse": False}, {BRANCH: False}),
    (
        {"secondary_offload_min_priority": 0, "cold_tier_offload_min_priority": 0},
        {"cold_tier_offload_min_priority": 20},
    ),
    ({**DISK, "disk_write_through": True, "disk_io_threads": 1}, {"disk_io_threads": 0}),
    *(({**DISK, **option}, {"disk_cache_size": 0}) for option in DISK_OPTIONS),
    *(({**DISK, **option}, V1) for option in DISK_OPTIONS),
    (
        {"disk_io_threads": 0, "disk_protected_copy_fraction": 1, **V1},
        {"disk_keep_copy_after_restore": True},
    ),
    ({**DONOR, **DISK}, LEVEL),
    ({**DONOR, "enable_kv_pool_rebalance": True}, LEVEL),
    ({**DONOR, **LEVEL}, V1),
    (DONOR, {"remote_cache_config.donor": None}),
    (DONOR, {"remote_cache_config.donor.size": (1 << 30) - 1}),
    ({**DONOR, f"{TRANSPORT}.kind": "nixl"}, {f"{TRANSPORT}.compact_host_memory": False}),
    ({"dtype": "mixed_nvfp4_fp8", "mixed_precision_first_n": 0}, {"mixed_precision_last_n": 0}),
    ({"mixed_precision_first_n": 0, "mixed_precision_last_n": 0}, {"dtype": "MIXED_nvfp4_float16"}),
    ({"dtype": "mixed_nvfp4_fp8"}, V1),
    (
        {
            "block_reuse_config.policy": "per_conversation",
            "block_reuse_config.drop_extended_turns": True,
        },
        {"block_reuse_config.policy": "per_request"},
    ),
    ({COLD_STATES: 1}, {COLD_STATES: 0}),
    ({COLD_STATES: None}, {COLD_STATES: "2"}),
    ({"defer_context_only_release": True}, V1),
    ({"defer_generation_only_release": True}, V1),
    (
        {"deferred_release_thread": True, "defer_context_only_release": True},
        {"defer_context_only_release": False},
    ),
    ({"mixed_precision_reuse": "recompute"}, {"mixed_precision_reuse": "never"}),
    (
        {"kv_pool_rebalance_config.moving_average_decay": 0.5},
        {"kv_pool_rebalance_config.moving_average_decay": 1},
    ),
]


@pytest.mark.parametrize(("taken", "change"), CACHE_CONFLICTS, ids=json.dumps)
def test_cache_conflict(config, taken, change):
    config.holding(json.dumps({"kv_cache_config": nested(taken)})).check(*RELEASE, status=0)
    config.holding(json.dumps({"kv_cache_config": nested(taken | change)}))
    for options in ((), RELEASE):
        assert not any("unknown key" in error["message"] for error in config.errors(*options))


KVBM = {"kv_connector_config.connector": "kvbm"}
HOST_TIER = "kv_cache_config.host_cache_size"
V2 = "kv_cache_config.use_kv_cache_manager_v2"


@pytest.mark.parametrize(
    ("settings", "path"),
    [
        ({HOST_TIER: 1_000_000}, HOST_TIER),
        ({HOST_TIER: 1_000_000, V2: False}, HOST_TIER),
        ({"kv_cache_config": DISK}, "kv_cache_config.disk_cache_size"),
        ({"max_beam_width": 2}, "max_beam_width"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size"),
        ({"context_parallel_size": 2}, "context_parallel_size"),
        ({"enable_attention_dp": True, V2: False}, "enable_attention_dp"),
    ],
)
def test_setting_that_no_connector_supports(config, settings, path):
    config.holding(json.dumps(nested({**settings, "kv_connector_config": None}))).check(status=0)
    (error,) = config.holding(json.dumps(nested(settings | KVBM))).errors()
    assert error["path"] == path
    assert "connector" in error["message"]


def test_connector_beside_no_host_tier_is_valid(config):
    assert config.holding(json.dumps(nested({HOST_TIER: 0, **KVBM}))).check(status=0)["valid"]


@pytest.mark.parametrize(("role", "is_turned_off"), [("both", True), ("capacity", False)])
def test_mooncake_connector_starts_beside_a_host_tier(config, role, is_turned_off):
    store = {"pool": "master:1", "model_key": "m", "role": role}
    connector = {"connector": "mooncake-store", "mooncake_store": store}
    config.holding(json.dumps(nested({HOST_TIER: 1, "kv_connector_config": connector})))
    paths = [problem["path"] for problem in config.check(status=0)["problems"]]
    assert (HOST_TIER in paths) == is_turned_off


def test_no_rule_advises_deleting_a_key():
    rules = [*DEPRECATIONS, *(rule for section in ServerArgs.sections() for rule in section.rules)]
    assert [rule.message for rule in rules if "delete" in rule.message.lower()] == []
