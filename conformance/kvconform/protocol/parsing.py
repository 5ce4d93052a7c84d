"""An implementation's own reading of `llm_args`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Parsed:
    values: Mapping[str, Any]
    """The settings in effect, defaults included, as plain data in the shape of `llm_args`."""
    warnings: Sequence[str] = ()


class Parsing(Protocol):
    """`Capability.CONFIG`. This is a method of the implementation: no manager is made."""

    def parse(self, llm_args: dict[str, Any]) -> Parsed:
        """Refuse by raising `ValueError` or `TypeError`, with the message that a user would see."""
