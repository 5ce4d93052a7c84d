"""A case: a configuration, what it needs of a backend, and a script that drives the engine."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from kvconform.engine.config import Config
from kvconform.engine.sim import Sim
from kvconform.protocol import Capability
from kvconform.spec import CLAUSES, PROFILES


@dataclass(frozen=True)
class Case:
    id: str
    clauses: tuple[str, ...]
    config: Config
    script: Callable[[Sim], None]
    capabilities: frozenset[Capability] = frozenset()
    """What it needs beyond what its configuration does."""
    traits: Mapping[str, object] = field(default_factory=dict)
    """The traits that its manager must have."""
    chunk: int | None = None

    @property
    def profile(self) -> str:
        """The last, in the spec's order, of those that its clauses and configuration are in."""
        reached: Iterable[str] = {CLAUSES[c].profile for c in self.clauses} | self.config.profiles()
        return max(reached, key=PROFILES.index, default="core")
