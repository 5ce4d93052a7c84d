"""The report as a person reads it. Text from outside is only ever printed as `Text`."""

from collections import Counter
from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvconform.report.model import CaseReport, FindingReport, Report
from kvconform.results import Outcome
from kvconform.spec import PROFILES

__all__ = ["show"]

STYLES: dict[Outcome, str] = {
    "passed": "green",
    "failed": "red",
    "advisory": "yellow",
    "known_failure": "yellow",
    "unsupported": "dim",
    "error": "red",
}
VERDICTS = {
    "pass": ("PASS", "bold green"),
    "fail": ("FAIL", "bold red"),
    "broken": ("NO VERDICT", "bold yellow"),
}

Sighting = tuple[CaseReport, FindingReport]


def show(report: Report, console: Console, errors: Console) -> None:
    if report.cases:
        console.print(_by_profile(report.cases), soft_wrap=False)
        console.print()
    for clause, sightings in _by_clause(report).items():
        _show_clause(report, clause, sightings, console)
    if report.verdict == "broken":
        errors.print(Text.assemble(("error: ", "bold red"), report.reason), soft_wrap=True)
        for case in report.cases:
            if case.outcome == "error":
                _show_lines({"output": case.output, "rerun": case.rerun}, errors)
    console.print(_verdict_line(report), soft_wrap=True)


def _by_profile(cases: Sequence[CaseReport]) -> Table:
    counts = Counter((case.profile, case.outcome) for case in cases)
    seen = {"passed", "failed"} | {case.outcome for case in cases}
    outcomes = [outcome for outcome in STYLES if outcome in seen]
    table = Table("profile", box=box.SIMPLE_HEAD, show_edge=False)
    for outcome in outcomes:
        table.add_column(outcome.replace("_", " "), justify="right")
    for profile in PROFILES:
        row = {outcome: counts[profile, outcome] for outcome in outcomes}
        if any(row.values()):
            cells = (Text(str(n), STYLES[outcome] if n else "dim") for outcome, n in row.items())
            table.add_row(profile, *cells)
    return table


def _by_clause(report: Report) -> dict[str, list[Sighting]]:
    """SHOULDs come first, which leaves the failures next to the verdict."""
    groups: dict[str, list[Sighting]] = {}
    for case in report.cases:
        for finding in case.findings:
            groups.setdefault(finding.clause, []).append((case, finding))
    return dict(sorted(groups.items(), key=lambda group: report.clauses[group[0]].level == "MUST"))


def _show_clause(report: Report, clause: str, sightings: list[Sighting], console: Console) -> None:
    wording = report.clauses[clause]
    label, style = ("FAILED", "bold red") if wording.level == "MUST" else ("ADVISORY", "yellow")
    console.print(Text.assemble((f"{label} {clause}", style), f": {wording.text}"), soft_wrap=True)
    case, finding = sightings[0]
    console.print(Text(f"  {finding.message}"), soft_wrap=True)
    _show_lines(
        {**finding.details, "output": case.output, "case": case.id, "rerun": case.rerun}, console
    )
    if others := len({other.id for other, _ in sightings}) - 1:
        console.print(Text(f"  and {others} more under {clause}", "dim"), soft_wrap=True)
    console.print()


def _show_lines(lines: Mapping[str, str], console: Console) -> None:
    width = max(8, *map(len, lines))
    for label, value in lines.items():
        if value:
            # A newline in a command is part of it, so indenting would change what it runs.
            hanging = value if label == "rerun" else value.replace("\n", "\n" + " " * (width + 4))
            console.print(Text.assemble((f"  {label:{width}}  ", "dim"), hanging), soft_wrap=True)


def _verdict_line(report: Report) -> Text:
    subject = report.implementation
    counts = Counter(case.outcome for case in report.cases)
    line = Text.assemble(VERDICTS[report.verdict])
    if not counts:
        return line.append(f" on {subject.name}: no case was run")
    outcomes = ", ".join(f"{counts[o]} {o.replace('_', ' ')}" for o in STYLES if counts[o])
    line.append(f" {subject.name} {subject.version}: {outcomes}")
    if not report.complete:
        why = f": {report.reason}" if report.verdict == "fail" else ""
        reached = f"{len(report.cases)} of {_cases(report.selection.count)}"
        line.append(f" (partial run, incomplete after {reached}{why})", "yellow")
    elif not report.selection.whole:
        line.append(f" (partial run of {_cases(report.selection.count)})", "yellow")
    return line


def _cases(count: int) -> str:
    return f"{count} case" if count == 1 else f"{count} cases"
