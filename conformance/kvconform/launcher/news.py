"""What the launcher hears of its workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvconform.results import CaseResult, Lines


@dataclass(frozen=True)
class Loaded:
    name: str
    version: str
    capabilities: list[str]
    block_sizes: list[int] | None
    warnings: Sequence[str] = ()
    device: str | None = None
    connector: str | None = None


@dataclass(frozen=True)
class LoadFailed:
    message: str


@dataclass(frozen=True)
class Finished:
    result: CaseResult
    output: str = ""
    """The end of what was printed, if the case went wrong."""


@dataclass(frozen=True)
class Covered:
    files: Mapping[str, Lines]


@dataclass(frozen=True)
class AtBreakpoint:
    """A worker has no terminal, so the run goes on in the launcher's own process."""


@dataclass(frozen=True)
class Died:
    status: int
    """Negative for a signal."""
    stacks: str
    """What faulthandler wrote."""
    output: str
    case: str | None = None
    """The one that it was running, if any."""
    was_loading: bool = False


News = Loaded | LoadFailed | Finished | Covered | AtBreakpoint | Died
