"""A case for a server."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvconform.server.scenario import Request
from kvconform.server.subject import Feature, Server
from kvconform.spec import CLAUSES

_PROFILES: dict[Feature, str] = {
    "cache_salt": "server_salts",
    "lora": "server_lora",
    "choices": "server_choices",
}


@dataclass(frozen=True)
class ServerCase:
    id: str
    clauses: tuple[str, ...]
    scenarios: Callable[[Server, int], Iterable[list[Request]]]
    """Given the run's seed too. All but the cases of `--fuzz` have one."""
    needs: frozenset[Feature] = frozenset()
    is_quick: bool = False
    is_thorough: bool = False
    is_asked_for: bool = False
    """Whether it is a user's scenario or part of `--fuzz`, which `--quick` does not leave out."""
    timeout_factor: int = 40
    """The run's time-out is for a server's silence. A whole case may take this many times that."""

    def __str__(self) -> str:
        return self.id

    @property
    def profile(self) -> str:
        own = (profile for feature, profile in _PROFILES.items() if feature in self.needs)
        return next(own, CLAUSES[self.clauses[0]].profile)
