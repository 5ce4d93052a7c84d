"""What running one case gives."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Outcome = Literal["passed", "failed", "advisory", "known_failure", "unsupported", "error"]


@dataclass(frozen=True)
class Finding:
    """One clause that did not hold."""

    clause: str
    message: str
    details: dict[str, str] = field(default_factory=dict)
    """Labelled lines, in the order to show them: request, position, expected, found and so on."""


class Lines(NamedTuple):
    """Of one source file."""

    statements: list[int]
    missed: set[int]


@dataclass
class Notes:
    """What the managers of one case gather besides a violation."""

    advisories: list[Finding] = field(default_factory=list)
    hits: Counter[str] = field(default_factory=Counter)
    """The fields of a report's `hits`."""
    allowances: Counter[str] = field(default_factory=Counter)
    traits: dict[str, Any] | None = None
    """Those of its first manager."""

    situations: list[dict[str, bool]] | None = None
    """If this is a list, each manager adds what its events show."""
    is_told: bool = False
    """Whether a story under conditions has had room to reach its end."""

    def advise(self, finding: Finding) -> None:
        """One example of each clause is enough."""
        if all(finding.clause != earlier.clause for earlier in self.advisories):
            self.advisories.append(finding)


@dataclass(frozen=True)
class Cell:
    """One page in one step."""

    step: int
    owners: list[str]
    writers: list[str]
    misread_by: str | None = None
    overwritten_by: str | None = None
    """Who made the write that the bad read found."""
    then: list[str] = field(default_factory=list)
    """The calls after this step by which a request that held the page gave its pages up."""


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
    hits: dict[str, int] = field(default_factory=dict)
    allowances: dict[str, int] = field(default_factory=dict)
