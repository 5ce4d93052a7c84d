"""The content of `report.json`."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic.json_schema import SkipJsonSchema

from kvconform.jsonfiles import DIALECT
from kvconform.results import Outcome, Timeline

Verdict = Literal["pass", "fail", "broken"]

_TRAITS_THAT_EXCUSE_HITS = (
    "hit_granularity",
    "recomputed_blocks",
    "retention",
    "drops_preempted",
    "stops_at_forks",
)
_MOST_CHARACTERS = 4200
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def _legible(text: str) -> str:
    """Escape the characters that could act on a terminal, and cut the middle out of a long text."""
    kept = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
    half = _MOST_CHARACTERS // 2 - 20
    return kept if len(kept) <= _MOST_CHARACTERS else f"{kept[:half]} [... cut ...] {kept[-half:]}"


Text = Annotated[str, AfterValidator(_legible)]
"""Text that comes from an adapter."""


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Identity(_Record):
    name: Text
    version: Text


class Selection(_Record):
    """The cases that were asked for."""

    whole: bool
    """Whether they are every case of the suite."""
    count: int
    clauses: list[str]
    cases: list[str]
    profiles: list[str]
    files: list[str]
    keyword: str = ""
    scenarios: list[str] = Field(default_factory=list)
    """The files and folders that were added to the suite's cases."""
    shard: str = ""
    """`I/N`, if this is one shard of those cases."""


class ClauseText(_Record):
    level: Literal["MUST", "SHOULD"]
    text: str


class FindingReport(_Record):
    """One clause that did not hold."""

    clause: str
    message: Text
    details: dict[str, Text]
    """Labelled lines, in the order to show them."""


class CaseReport(_Record):
    id: str
    clauses: list[str]
    """The clauses that the case is about. A finding may name any other."""
    profile: str
    outcome: Outcome
    findings: list[FindingReport] = Field(default_factory=list)
    """The violated MUST first, if there is one, then each SHOULD that was missed."""
    reason: Text = ""
    """Why the case is unsupported or was cut short, what the error was, or the baseline's reason
    for a failure."""
    symptoms: list[Text] = Field(default_factory=list)
    """After a failure in a shard or under a baseline: each distinct violation that the case shows
    if it goes on past them."""
    output: Text = ""
    """The end of what the adapter printed, after a failure or an error."""
    rerun: str = ""
    """The shell command that runs this case alone, unless it passed or is unsupported."""
    scenario: str = ""
    """After a failure, the file that `kvconform replay` reproduces it from, beside this report."""
    scenario_content: SkipJsonSchema[dict[str, Any] | None] = Field(default=None, exclude=True)
    timeline: Timeline | None = None
    """After a failure, what happened to the pages around it."""
    pool_tokens: int | None = None
    """The size of the case's pool, if it has findings."""
    new: bool = False
    """Whether this is a failure in a case that the baseline's suite did not have."""

    @property
    def violated(self) -> str | None:
        """The MUST that did not hold. A case that only `--require` fails has none."""
        went_wrong = self.outcome in ("failed", "known_failure")
        return self.findings[0].clause if went_wrong and self.findings else None


class Mismatch(_Record):
    kind: Literal[
        "now_passes", "other_clause", "other_symptom", "not_run", "no_such_case", "dropped"
    ]
    message: str


class BaselineReport(_Record):
    file: str
    updated: bool
    """Whether this run wrote the file."""
    mismatches: list[Mismatch]
    """Where the file no longer describes the implementation. Each fails the run."""


class Hits(_Record):
    """The hits and probes that were judged, of those that had any committed token in reach."""

    judged: int = 0
    exact: int = 0
    """The hits whose lower and upper bound were equal."""
    judged_after_eviction: int = 0
    """The hits that came once the pool may have had to evict."""
    exact_after_eviction: int = 0


class FileCoverage(_Record):
    statements: int
    missed: int
    lines: str
    """The lines that no case reached, such as `3, 10-14`."""


class Report(_Record):
    """One run of kvconform."""

    version: Literal[1]
    verdict: Verdict
    reason: Text
    """Why there is no verdict, or why a failing run was cut short."""
    complete: bool
    """Whether every selected case has an outcome."""
    suite: Identity
    implementation: Identity
    """As the adapter declares it. If it did not load: the `--impl` value, and `unknown`."""
    impl: str
    """The `--impl` value."""
    options: dict[str, str]
    device: str | None
    connector: str | None = None
    """Set if the backend's own connector was the subject."""
    seed: int
    capabilities: list[str]
    block_sizes: list[int] | None
    """The declared block sizes. Null means any."""
    traits: dict[str, list[Any]]
    """Each value that a trait had, over the managers of this run."""
    selection: Selection
    clauses: dict[str, ClauseText]
    """The clauses that findings name."""
    cases: list[CaseReport]
    """In the suite's fixed order. A case that was not reached is left out."""
    hits: Hits = Hits()
    allowances: dict[str, int] = Field(default_factory=dict)
    """How often each allowance has excused the implementation."""
    coverage: dict[str, FileCoverage] = Field(default_factory=dict)
    """With `--cov`, by source file."""
    required: list[str] = Field(default_factory=list)
    """The profiles in which an unsupported case has failed instead."""
    baseline: BaselineReport | None = None
    warnings: list[Text] = Field(default_factory=list)
    """What the adapter has to say, such as that the backend's version has not been tried."""
    notes: list[str] = Field(default_factory=list)
    """Remarks on the baseline and the required profiles, which do not affect the verdict."""

    @property
    def covers_suite(self) -> bool:
        return self.complete and self.selection.whole

    @property
    def requires_little(self) -> bool:
        """Whether traits have excused much, or left most hits without an exact bound."""
        excused = sum(self.allowances.get(name, 0) for name in _TRAITS_THAT_EXCUSE_HITS)
        is_inexact = self.hits.exact * 3 < self.hits.judged and not self.connector
        return self.selection.whole and (is_inexact or excused * 5 > self.hits.judged)

    @property
    def widest_allowance(self) -> str | None:
        """The trait's allowance that has excused the most hits."""
        used = [name for name in _TRAITS_THAT_EXCUSE_HITS if self.allowances.get(name)]
        return max(used, key=self.allowances.__getitem__, default=None)

    @property
    def exit_status(self) -> int:
        return {"pass": 0, "fail": 1, "broken": 2}[self.verdict]


def json_schema() -> dict[str, Any]:
    """The content of `schemas/report.schema.json`."""
    return DIALECT | Report.model_json_schema()
