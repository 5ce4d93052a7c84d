"""What the controller of a run hears from the processes that run its cases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvconform.results import CaseResult, Lines


@dataclass(frozen=True)
class Collected:
    """The selected cases that are left after pytest's own filters."""

    cases: Sequence[str]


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
class Started:
    case: str


@dataclass(frozen=True)
class Finished:
    result: CaseResult
    output: str = ""
    """The end of what was printed, if the case went wrong."""


@dataclass(frozen=True)
class Failing:
    """A case has failed, and is run again for its other symptoms. The worker may not survive."""

    result: CaseResult
    output: str = ""


@dataclass(frozen=True)
class Ended:
    """There are no more cases, and the backend has been shut down."""

    covered: Mapping[str, Lines]
    results: Sequence[CaseResult] = ()
    """A result for each thing that has gone wrong outside any case."""
    output: str = ""


@dataclass(frozen=True)
class AtBreakpoint:
    """The backend has called `breakpoint()`.

    A worker has no terminal, so the run goes on in the controller's own process.
    """


@dataclass(frozen=True)
class Died:
    status: int | None
    """Negative for a signal. `None` if it is not known, as for a worker on another machine."""
    stacks: str
    """What faulthandler wrote."""
    output: str
    case: str | None = None
    """The case that the worker was running, if any."""
    was_loading: bool = False
    was_exiting: bool = False


Message = (
    Collected | Loaded | LoadFailed | Started | Failing | Finished | Ended | AtBreakpoint | Died
)
