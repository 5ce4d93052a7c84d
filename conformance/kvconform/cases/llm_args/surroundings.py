"""What must be given beside a setting before the rules let it be judged alone."""

from typing import Any

CACHE = "kv_cache_config"
CONNECTOR = "kv_connector_config"
MOONCAKE = f"{CONNECTOR}.mooncake_store"
DISK: dict[str, Any] = {f"{CACHE}.disk_cache_size": 1, f"{CACHE}.disk_cache_path": "."}

_NEEDS: dict[str, dict[str, Any]] = {
    f"{CACHE}.disk_cache_size": DISK,
    f"{CACHE}.disk_io_threads": DISK,
    f"{CACHE}.disk_keep_copy_after_restore": DISK,
    f"{CACHE}.disk_protected_copy_fraction": DISK,
    f"{CACHE}.disk_write_through": {**DISK, f"{CACHE}.disk_io_threads": 1},
    f"{CACHE}.block_reuse_config.drop_extended_turns": {
        f"{CACHE}.block_reuse_config.policy": "per_conversation"
    },
    f"{CACHE}.kv_events_config": {f"{CACHE}.kv_events_config": {}},
    MOONCAKE: {
        f"{CONNECTOR}.connector": "mooncake-store",
        f"{MOONCAKE}.pool": "master:50051",
        f"{MOONCAKE}.model_key": "model",
    },
    f"{CONNECTOR}.connector": {
        f"{CONNECTOR}.connector_module": "store",
        f"{CONNECTOR}.connector_scheduler_class": "Scheduler",
        f"{CONNECTOR}.connector_worker_class": "Worker",
    },
    CONNECTOR: {f"{CONNECTOR}.connector": "lmcache"},
}
"""The settings that a path or a section needs. The first entry that covers a path applies."""


def around(path: str) -> dict[str, Any]:
    """The other settings without which a parser would refuse the setting at `path`."""
    needs = next((_NEEDS[at] for at in _NEEDS if f"{path}.".startswith(f"{at}.")), {})
    return {other: value for other, value in needs.items() if other != path}
