"""What is under test."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kvconform.protocol import Declaration, Implementation


@dataclass(frozen=True)
class Subject:
    implementation: Implementation
    declaration: Declaration
    options: Mapping[str, str] = field(default_factory=dict)
    device: str | None = None
    seed: int = 0
