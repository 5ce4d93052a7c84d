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
    """Gives lists of requests, for a server and a seed. Only a case of `--fuzz` gives several."""
    needs: frozenset[Feature] = frozenset()
    is_quick: bool = False
    is_thorough: bool = False
    is_asked_for: bool = False
    """Whether the case is a user's scenario or part of `--fuzz`. `--quick` keeps such cases."""
    timeout_factor: int = 40
    """`--timeout` limits a server's silence. A whole case may take this many times as long."""

    def __str__(self) -> str:
        return self.id

    @property
    def profile(self) -> str:
        own = (profile for feature, profile in _PROFILES.items() if feature in self.needs)
        return next(own, CLAUSES[self.clauses[0]].profile)
