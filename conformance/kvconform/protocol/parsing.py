"""An implementation's own reading of `llm_args`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Parsed:
    """What `parse` returns."""

    values: Mapping[str, Any]
    """The settings in effect, defaults included, as plain data in the shape of `llm_args`."""
    warnings: Sequence[str] = ()
    """The warnings that the parser gave."""


class Parsing(Protocol):
    """An implementation with the capability `config`. No manager is made to call `parse`."""

    def parse(self, llm_args: dict[str, Any]) -> Parsed:
        """Run the backend's parser on these settings.

        To refuse them, raise `ValueError` or `TypeError` with the message that a user would see.
        """
