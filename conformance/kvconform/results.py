"""What running one case gives."""

from dataclasses import dataclass, field
from typing import Any, Literal

Outcome = Literal["passed", "failed", "advisory", "known_failure", "unsupported", "error"]


@dataclass(frozen=True)
class Finding:
    """One clause that did not hold."""

    clause: str
    message: str
    details: dict[str, str] = field(default_factory=dict)
    """Labelled lines, in the order to show them: request, position, expected, found and so on."""


@dataclass(frozen=True)
class Cell:
    """One page in one step."""

    step: int
    owners: list[str]
    writers: list[str]
    misread_by: str | None = None


@dataclass(frozen=True)
class Row:
    pool: int
    page: int
    cells: list[Cell]
    """Only those in which the page had an owner or a writer."""


@dataclass(frozen=True)
class Timeline:
    """The last steps before a failure, for the pages nearest to it."""

    steps: list[int]
    rows: list[Row]


@dataclass(frozen=True)
class CaseResult:
    id: str
    clauses: tuple[str, ...]
    profile: str
    outcome: Outcome
    findings: tuple[Finding, ...] = ()
    """The violated MUST first, if there is one, then each SHOULD that was missed."""
    reason: str = ""
    """Why the case is unsupported, or what the error was."""
    traits: dict[str, Any] | None = None
    """The traits of the case's manager, if one was made."""
    scenario: dict[str, Any] | None = None
    """For a failure, the content of a scenario file."""
    timeline: Timeline | None = None
