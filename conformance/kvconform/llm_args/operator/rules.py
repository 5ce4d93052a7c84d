"""TensorRT-LLM's rules that kvref lacks. Paths are relative to the section.

They were read in NVIDIA/TensorRT-LLM at 9a26fd47c2, in `llmapi/llm_args.py` and, for connectors,
`_torch/pyexecutor/py_executor.py`. The Mooncake connector's exceptions are in
`docs/source/features/kv-cache-connector.md` at 064b081150.
"""

from typing import Any

from kvref.config import rules as kvref
from kvref.config.conditions import Computed, Given, error, in_use, none_of, one_of, warning
from kvref.config.presets import PRESETS

_V1 = one_of("use_kv_cache_manager_v2", False)
_REMOTE_LEVEL = "remote_cache_config.level"
_V2_ONLY = (
    in_use("remote_cache_config"),
    in_use("defer_context_only_release"),
    in_use("defer_generation_only_release"),
    in_use("deferred_release_thread"),
)

REMOTE = (
    error(
        "level",
        "is missing, and so is donor. Give one of them, or both.",
        one_of("level", None),
        one_of("donor", None),
    ),
)

REMOTE_TRANSPORT = (
    *(
        error(name, "is only for kind nixl.", Given(name), one_of("kind", "fabric"))
        for name in ("ucx_devices", "transfer_timeout_s")
    ),
    *(
        error(name, "is only for kind fabric.", Given(name), one_of("kind", "nixl"))
        for name in ("donor_reserve_size", "compact_host_memory")
    ),
)

CACHE = (
    *kvref.CACHE,
    *(error(option.path, kvref.NEEDS_V2, option, _V1) for option in _V2_ONLY),
    # kvref's models take this pair with reuse off, so that they can read their own dumps.
    error(
        kvref.BRANCH,
        "is false, but its alias mamba_state_config.enable_branch_snapshot is true. "
        "Set the alias to false.",
        Given(kvref.BRANCH),
        one_of(kvref.BRANCH, False),
        in_use("mamba_state_config.enable_branch_snapshot"),
        one_of("enable_block_reuse", False),
    ),
    error(
        _REMOTE_LEVEL,
        "takes the disk tier's place, so disk_cache_size must be 0.",
        in_use(_REMOTE_LEVEL),
        in_use("disk_cache_size"),
    ),
    error(
        _REMOTE_LEVEL,
        "cannot be combined with pool rebalancing. Set enable_kv_pool_rebalance to false.",
        in_use(_REMOTE_LEVEL),
        in_use("enable_kv_pool_rebalance"),
    ),
    error(
        "deferred_release_thread",
        "needs defer_context_only_release or defer_generation_only_release.",
        in_use("deferred_release_thread"),
        one_of("defer_context_only_release", False),
        one_of("defer_generation_only_release", False),
    ),
)


def _is_mooncake(connector: Any) -> bool:
    if connector.connector_module is None:
        return bool(connector.connector == "mooncake-store")
    return bool(connector.connector_module == PRESETS["mooncake-store"].connector_module)


def _is_other_connector(connector: Any) -> bool:
    return connector is not None and not _is_mooncake(connector)


def _is_mooncake_that_moves_kv(connector: Any) -> bool:
    if connector is None or not _is_mooncake(connector):
        return False
    return getattr(connector.mooncake_store, "role", "both") != "capacity"


_CONNECTOR = in_use("kv_connector_config")
_OTHER_CONNECTOR = Computed(("kv_connector_config",), _is_other_connector)
_HOST_TIER = "kv_cache_config.host_cache_size"
_DISK_TIER = "kv_cache_config.disk_cache_size"
_V2_KEY = "kv_cache_config.use_kv_cache_manager_v2"
_UNSUPPORTED = (
    "is not supported with a KV connector: the server does not start, or in older releases may "
    "load wrong KV."
)

TOP_LEVEL = (
    *kvref.TOP_LEVEL,
    error(
        _HOST_TIER,
        f"a host tier {_UNSUPPORTED} Set it to 0.",
        in_use(_HOST_TIER),
        _OTHER_CONNECTOR,
    ),
    error(
        _DISK_TIER,
        f"a disk tier {_UNSUPPORTED} Set it to 0.",
        in_use(_DISK_TIER),
        _OTHER_CONNECTOR,
        none_of(_V2_KEY, False),  # V1 makes no disk tier.
    ),
    *(
        warning(
            tier,
            "has no effect: the Mooncake connector turns it off, unless its role is capacity.",
            in_use(tier),
            Computed(("kv_connector_config",), _is_mooncake_that_moves_kv),
        )
        for tier in (_HOST_TIER, _DISK_TIER)
    ),
    *(
        error(name, f"{{value}} {_UNSUPPORTED} Set it to 1.", none_of(name, None, 1), _CONNECTOR)
        for name in ("max_beam_width", "pipeline_parallel_size", "context_parallel_size")
    ),
    error(
        "enable_attention_dp",
        f"with a KV connector, this needs the V2 manager. Set {_V2_KEY} to true.",
        in_use("enable_attention_dp"),
        _CONNECTOR,
        one_of(_V2_KEY, False),
    ),
)

DEPRECATIONS = (
    *kvref.CACHE_DEPRECATIONS,
    warning(
        "use_kv_cache_manager_v2",
        "the V1 manager is deprecated, and is to be removed three months after 1.4.",
        _V1,
    ),
)
"""Rules of `kv_cache_config`. `releases.yaml` says from which release each one holds."""
