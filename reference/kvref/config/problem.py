"""What is wrong with a setting."""

from typing import Literal, NamedTuple

Severity = Literal["error", "warning"]


class Problem(NamedTuple):
    severity: Severity
    path: tuple[str | int, ...]
    message: str
    """Says how to fix it."""

    def __str__(self) -> str:
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path)
        place = "".join(steps).removeprefix(".") or "llm_args"
        return self.message if self.message.startswith(f"{place} ") else f"{place}: {self.message}"


class ConfigWarning(UserWarning):
    """A setting is deprecated, overridden or without effect."""
