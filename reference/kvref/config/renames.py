"""Keys that TensorRT-LLM has renamed, moved or removed."""

from typing import NamedTuple


class Rename(NamedTuple):
    old: tuple[str, ...]
    new: tuple[str, ...] | None
    """The key's present path, or `None` if it was removed."""
    still_accepted: bool

    def advice(self) -> str:
        old = ".".join(self.old)
        if self.new is None:
            return f"{old} was removed after TensorRT-LLM 1.2.1, and has no successor."
        new = ".".join(self.new)
        edit = "Rename the key" if self.old[:-1] == self.new[:-1] else "Move the value there"
        change = "is a deprecated alias of" if self.still_accepted else "is now called"
        return f"{old} {change} {new}. {edit}; the meaning is unchanged."


_CACHE = "kv_cache_config"
_POLICY = (_CACHE, "block_reuse_config", "policy")

INTERVAL_ALIAS = Rename(
    (_CACHE, "mamba_state_cache_interval"),
    (_CACHE, "mamba_state_config", "periodic_snapshot_interval"),
    still_accepted=True,
)
OFFLOAD_ALIAS = Rename(
    (_CACHE, "secondary_offload_min_priority"),
    (_CACHE, "cold_tier_offload_min_priority"),
    still_accepted=True,
)
BRANCH_ALIAS = Rename(
    (_CACHE, "mamba_state_config", "enable_branch_snapshot"),
    (_CACHE, "block_reuse_config", "enable_branch_snapshot"),
    still_accepted=True,
)

RENAMES = (
    Rename((_CACHE, "block_reuse_config", "block_reuse_policy"), _POLICY, still_accepted=False),
    Rename((_CACHE, "block_reuse_policy"), _POLICY, still_accepted=False),
    INTERVAL_ALIAS,
    Rename((_CACHE, "onboard_blocks"), None, still_accepted=False),
    Rename(("kv_cache_dtype",), (_CACHE, "dtype"), still_accepted=False),
    OFFLOAD_ALIAS,
    BRANCH_ALIAS,
)
RENAMED = {rename.old: rename for rename in RENAMES}
