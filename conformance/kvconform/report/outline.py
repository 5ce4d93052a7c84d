"""What every view of a report says: the headline, the counts, and the findings by clause."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, get_args

from kvconform.report.model import CaseReport, FindingReport, Report
from kvconform.results import Outcome
from kvconform.spec import PROFILES

OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
VERDICTS = {"pass": "PASS", "fail": "FAIL", "broken": "NO VERDICT"}


class Sighting(NamedTuple):
    case: CaseReport
    finding: FindingReport

    @property
    def is_violation(self) -> bool:
        return self.finding.clause == self.case.violated

    @property
    def is_new(self) -> bool:
        return self.is_violation and self.case.new

    @property
    def size(self) -> float:
        """The size of the case's pool. The smallest makes the best example."""
        return self.case.pool_tokens or math.inf


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def all_sightings(report: Report) -> Iterator[Sighting]:
    return (Sighting(case, finding) for case in report.cases for finding in case.findings)


def by_profile(report: Report) -> dict[str, Counter[Outcome]]:
    counts: dict[str, Counter[Outcome]] = {profile: Counter() for profile in PROFILES}
    for case in report.cases:
        counts[case.profile][case.outcome] += 1
    return {profile: count for profile, count in counts.items() if count}


def columns(report: Report) -> list[Outcome]:
    seen = {"passed", "failed"} | {case.outcome for case in report.cases}
    return [outcome for outcome in OUTCOMES if outcome in seen]


def by_clause(report: Report) -> dict[str, list[Sighting]]:
    """Group the findings by clause, MUSTs first. In a clause, failures and small pools go first."""
    groups: dict[str, list[Sighting]] = {}
    for sighting in all_sightings(report):
        groups.setdefault(sighting.finding.clause, []).append(sighting)
    for sightings in groups.values():
        sightings.sort(key=lambda s: (s.case.outcome != "failed", s.size))
    return dict(sorted(groups.items(), key=lambda item: report.clauses[item[0]].level != "MUST"))


def by_cause(sightings: list[Sighting]) -> list[list[Sighting]]:
    """Group the findings that differ only in their numbers and in the request's name."""
    groups: dict[tuple[object, ...], list[Sighting]] = {}
    for sighting in sightings:
        case, finding = sighting
        details, message = finding.details, finding.message
        name = re.escape(details.get("request", "0").partition(",")[0])
        pattern = details.get("where") or re.sub(rf"(?<!\w){name}(?!\w)|\d+", "#", message)
        hints = details.get("declaring"), details.get("at fault")
        cause = case.outcome, case.new, case.reason, pattern, hints
        groups.setdefault(cause, []).append(sighting)
    return list(groups.values())


def caveats(report: Report) -> list[str]:
    """Whatever makes the verdict say less than it seems to. No view leaves these out."""
    known = sum(case.outcome == "known_failure" for case in report.cases)
    found = {
        "partial run": not report.covers_suite and report.verdict != "broken",
        counted(known, "known failure"): known,
        "little was required": report.requires_little,
        "baseline does not match": report.baseline and report.baseline.mismatches,
    }
    return [caveat for caveat, applies in found.items() if applies]


def headline(report: Report) -> str:
    subject, qualifiers = report.implementation, ", ".join(caveats(report))
    verdict = VERDICTS[report.verdict] + (f" ({qualifiers})" if qualifiers else "")
    return f"{subject.name} {subject.version}: {verdict}"


def remarks(report: Report) -> list[str]:
    """Why the run is broken or fails, where no finding says so, and what else a reader needs."""
    unmet = Counter(c.reason for c in report.cases if c.outcome == "failed" and not c.findings)
    mismatches = report.baseline.mismatches if report.baseline else []
    return [
        *filter(None, [report.reason]),
        *(mismatch.message for mismatch in mismatches),
        *(f"{reason} ({count} of them)" for reason, count in unmet.items()),
        *report.warnings,
        *report.notes,
    ]
