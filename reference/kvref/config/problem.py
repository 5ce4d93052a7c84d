"""What is wrong with a setting."""

from typing import Literal, NamedTuple

KeyPath = tuple[str | int, ...]
Severity = Literal["error", "warning"]


def dotted(path: KeyPath) -> str:
    """Return a path as text, such as `[1].servers[0].port` for `(1, "servers", 0, "port")`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".")


class Problem(NamedTuple):
    severity: Severity
    path: KeyPath
    message: str
    """What is wrong, and how to fix it."""

    def __str__(self) -> str:
        place = dotted(self.path) or "llm_args"
        if self.message.startswith(f"{place} "):
            return self.message
        return f"{place}: {self.message}"


class ConfigWarning(UserWarning):
    """A setting is deprecated, overridden or without effect."""
