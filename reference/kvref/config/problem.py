"""What is wrong with a setting."""

from typing import Literal, NamedTuple

KeyPath = tuple[str | int, ...]
Severity = Literal["error", "warning"]


def dotted(path: KeyPath) -> str:
    """`[1].servers[0].kv_cache_config`, for (1, "servers", 0, "kv_cache_config")."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".")


class Problem(NamedTuple):
    severity: Severity
    path: KeyPath
    message: str
    """Says how to fix it."""

    def __str__(self) -> str:
        place = dotted(self.path) or "llm_args"
        return self.message if self.message.startswith(f"{place} ") else f"{place}: {self.message}"


class ConfigWarning(UserWarning):
    """A setting is deprecated, overridden or without effect."""
