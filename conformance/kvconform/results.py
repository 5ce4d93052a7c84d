"""What running one case gives."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kvconform.spec import CLAUSES

Outcome = Literal[
    "passed", "failed", "advisory", "known_failure", "cut_short", "unsupported", "error"
]


@dataclass(frozen=True)
class Finding:
    """One clause that did not hold."""

    clause: str
    message: str
    details: dict[str, str] = field(default_factory=dict)
    """Labelled lines, in the order to show them: request, position, expected, found and so on."""


class Lines(NamedTuple):
    """The statements of one source file, by line number, and those that no case has reached."""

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
    """The traits of the case's first manager."""

    situations: list[dict[str, bool]] | None = None
    """If this is a list, each manager appends which of the named situations it has reached."""
    cut_short: str = ""
    """Why the case has ended before its last step, though no clause was violated."""

    managers: int = 0
    """How many managers the case has made so far."""
    symptoms: list[str] = field(default_factory=list)
    violations_to_pass: int = 0
    """How many more violations the case may go past. By default the first one ends it."""

    def add_symptom(self, clause: str, gist: str) -> None:
        """Record a symptom. Baselines keep digests of its text, so the format must not change.

        Each new manager begins a new part of the case.
        """
        symptom = f"{clause} ({ascii(gist[:300])[1:-1]})" if gist else clause
        if self.managers > 1:
            symptom += f" in part {self.managers}"
        if symptom not in self.symptoms:
            self.symptoms.append(symptom)

    def count_hit(self, kind: Literal["judged", "exact"], *, is_after_eviction: bool) -> None:
        self.hits[kind] += 1
        self.hits[f"{kind}_after_eviction"] += is_after_eviction

    def advise(self, finding: Finding) -> None:
        """Record a missed SHOULD, unless the case already has one of that clause."""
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
    """A cell for each step in which the page had an owner or a writer."""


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
    """Why the case is unsupported or was cut short, or what the error was."""
    symptoms: tuple[str, ...] = ()
    """After a failure, each distinct violation that the case has shown."""
    traits: dict[str, Any] | None = None
    """The traits of the case's manager, if one was made."""
    scenario: dict[str, Any] | None = None
    """For a failure, the content of a scenario file."""
    timeline: Timeline | None = None
    hits: dict[str, int] = field(default_factory=dict)
    allowances: dict[str, int] = field(default_factory=dict)


OUTSIDE_ANY_CASE = "outside_any_case"
"""The id under which a report lists a failure of the backend before, between or after the cases."""


def failure_outside_any_case(finding: Finding, gist: str) -> CaseResult:
    clause = finding.clause
    symptoms = (f"{clause} ({gist})",)
    profile = CLAUSES[clause].profile
    return CaseResult(OUTSIDE_ANY_CASE, (clause,), profile, "failed", (finding,), symptoms=symptoms)
