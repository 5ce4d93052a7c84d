"""The report as a person reads it. Text from outside is only ever printed as `Text`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvconform.report import outline
from kvconform.report.model import Report
from kvconform.report.outline import Sighting, counted
from kvconform.results import Outcome

STYLES: dict[Outcome, str] = {
    "passed": "green",
    "failed": "red",
    "advisory": "yellow",
    "known_failure": "yellow",
    "cut_short": "dim",
    "unsupported": "dim",
    "error": "red",
}
VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "broken": "bold yellow"}
LINES_SHOWN = 10
_REASONS_SHOWN = 5


def show(report: Report, console: Console, errors: Console, folder: Path | None = None) -> None:
    """`folder` is where the scenario files are."""
    if report.cases:
        console.print(_by_profile(report), soft_wrap=False)
        _show_unsupported(report, console)
        _show_hits(report, console)
        console.print()
    _show_coverage(report, console)
    _show_known_failures(report, console)
    for (clause, _), sightings in _to_show_in_full(report).items():
        _show_clause(report, clause, sightings, console, folder)
    _show_unmet_requirements(report, console)
    _show_baseline(report, console)
    for warning in report.warnings:
        console.print(Text.assemble(("warning: ", "yellow"), warning), soft_wrap=True)
    if report.verdict == "broken":
        errors.print(Text.assemble(("error: ", "bold red"), report.reason), soft_wrap=True)
        for case in report.cases:
            if case.outcome == "error":
                _show_lines({"output": case.output, "rerun": case.rerun}, errors)
    console.print(_verdict_line(report), soft_wrap=True)


def _by_profile(report: Report) -> Table:
    outcomes = outline.columns(report)
    table = Table("profile", box=box.SIMPLE_HEAD, show_edge=False)
    for outcome in outcomes:
        table.add_column(outcome.replace("_", " "), justify="right")
    for profile, counts in _with_unsupported_profiles_folded(outline.by_profile(report)).items():
        cells = (Text(str(counts[o]), STYLES[o] if counts[o] else "dim") for o in outcomes)
        table.add_row(profile, *cells)
    return table


def _with_unsupported_profiles_folded(
    profiles: Mapping[str, Counter[Outcome]],
) -> Mapping[str, Counter[Outcome]]:
    """Profiles of which no case was supported share one row."""
    idle = [name for name, counts in profiles.items() if counts.total() == counts["unsupported"]]
    if len(idle) < 2:
        return profiles
    rows = {name: counts for name, counts in profiles.items() if name not in idle}
    rows[f"{len(idle)} other profiles"] = sum((profiles[name] for name in idle), Counter())
    return rows


def _show_hits(report: Report, console: Console) -> None:
    if report.selection.whole and (hits := report.hits).judged:
        after = hits.exact_after_eviction / max(1, hits.judged_after_eviction)
        overall = hits.exact / hits.judged
        of_all = f"{overall:.0%} of {hits.judged:,}"
        of_some = f"{after:.0%} of the {hits.judged_after_eviction:,} after an eviction"
        console.print(Text(f" Hits judged exactly: {of_all}, and {of_some}", "dim"), soft_wrap=True)
        if "cached_pages" not in report.capabilities and not report.connector:
            unjudged = hits.judged_after_eviction - hits.exact_after_eviction
            advice = (
                f" A lost hit could have gone unseen in {unjudged:,} lookups after an eviction. "
                "Declare `cached_pages` to have most of them judged."
            )
            console.print(Text(advice, "dim"), soft_wrap=True)


def _show_unsupported(report: Report, console: Console) -> None:
    reasons = Counter(case.reason for case in report.cases if case.outcome == "unsupported")
    if reasons:
        commonest = [f"{reason} ({n})" for reason, n in reasons.most_common(_REASONS_SHOWN)]
        others = reasons.total() - sum(n for _, n in reasons.most_common(_REASONS_SHOWN))
        if others:
            commonest.append(f"other reasons ({others})")
        console.print(Text(f" Unsupported: {'; '.join(commonest)}", "dim"), soft_wrap=True)


def _show_coverage(report: Report, console: Console) -> None:
    if statements := sum(file.statements for file in report.coverage.values()):
        reached = statements - sum(file.missed for file in report.coverage.values())
        console.print(
            f"Reached {reached:,} of {statements:,} statements ({reached / statements:.0%})."
        )
        for name, file in report.coverage.items():
            if file.missed:
                lines = "any" if file.missed == file.statements else file.lines
                console.print(Text(f"  {name}: not {lines}"), soft_wrap=True)
        console.print()


def _to_show_in_full(report: Report) -> dict[tuple[str, bool], list[Sighting]]:
    """Group the findings by clause, with new cases apart and known failures left out.

    SHOULDs come first, which leaves the failures next to the verdict.
    """
    groups: dict[tuple[str, bool], list[Sighting]] = {}
    for sighting in outline.all_sightings(report):
        if not (sighting.is_violation and sighting.case.outcome == "known_failure"):
            groups.setdefault((sighting.finding.clause, sighting.is_new), []).append(sighting)
    in_order = sorted(groups, key=lambda key: report.clauses[key[0]].level == "MUST")
    return {key: groups[key] for key in in_order}


def _show_clause(
    report: Report, clause: str, sightings: list[Sighting], console: Console, folder: Path | None
) -> None:
    wording = report.clauses[clause]
    label, style = ("FAILED", "bold red") if wording.level == "MUST" else ("ADVISORY", "yellow")
    case, finding = example = min(sightings, key=lambda sighting: sighting.size)
    where = " (in cases that are new since the baseline)" if example.is_new else ""
    heading = Text.assemble((f"{label} {clause}", style), f"{where}: {wording.text}")
    console.print(heading, soft_wrap=True)
    console.print(Text(f"  {finding.message}"), soft_wrap=True)
    scenario = str(folder / case.scenario) if folder and case.scenario else ""
    where_next = {"case": case.id, "scenario": scenario, "rerun": case.rerun}
    _show_lines({**finding.details, "output": case.output, **where_next}, console)
    if others := len({other.id for other, _ in sightings}) - 1:
        console.print(Text(f"  and {others} more under {clause}", "dim"), soft_wrap=True)
    console.print()


def _show_known_failures(report: Report, console: Console) -> None:
    groups: dict[tuple[str | None, str], list[str]] = {}
    for case in report.cases:
        if case.outcome == "known_failure":
            groups.setdefault((case.violated, case.reason), []).append(case.id)
    for (clause, reason), cases in groups.items():
        label = (f"KNOWN FAILURE {clause}", "yellow")
        _show_list(Text.assemble(label, f": {reason or 'no reason is given'}"), cases, console)


def _show_unmet_requirements(report: Report, console: Console) -> None:
    unmet = [case for case in report.cases if case.outcome == "failed" and not case.violated]
    if unmet:
        counts = Counter((case.reason, case.new) for case in unmet)
        lines = [
            f"{reason} ({counted(count, 'case')}{', new since the baseline' if new else ''})"
            for (reason, new), count in counts.items()
        ]
        heading = Text.assemble(("FAILED", "bold red"), ": required cases are unsupported")
        _show_list(heading, lines, console)


def _show_baseline(report: Report, console: Console) -> None:
    baseline = report.baseline
    if baseline and baseline.mismatches:
        advice = f": {baseline.file} does not match. If this is meant, run with --update-baseline"
        lines = [mismatch.message for mismatch in baseline.mismatches]
        _show_list(Text.assemble(("FAILED BASELINE", "bold red"), advice), lines, console)
    if baseline and baseline.updated:
        console.print(Text(f"Wrote {baseline.file}."), soft_wrap=True)
    for note in report.notes:
        console.print(Text.assemble(("note: ", "yellow"), note), soft_wrap=True)


def _show_list(heading: Text, lines: Sequence[str], console: Console) -> None:
    console.print(heading, soft_wrap=True)
    for line in lines[:LINES_SHOWN]:
        console.print(Text(f"  {line}"), soft_wrap=True)
    if len(lines) > LINES_SHOWN:
        console.print(Text(f"  and {len(lines) - LINES_SHOWN} more", "dim"))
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
    line = Text.assemble((outline.VERDICTS[report.verdict], VERDICT_STYLES[report.verdict]))
    if not counts:
        return line.append(f" on {subject.name}: no case was run")
    outcomes = ", ".join(_outcomes(counts[o], o) for o in outline.OUTCOMES if counts[o])
    connector = f" with {report.connector}" if report.connector else ""
    line.append(f" {subject.name} {subject.version}{connector}: {outcomes}")
    if report.baseline and report.baseline.mismatches:
        line.append("; the baseline does not match", "red")
    if report.requires_little:
        line.append("; its traits are so wide that little was required", "yellow")
        if widest := report.widest_allowance:
            line.append(f", mostly by `{widest}`", "yellow")
    selected = counted(report.selection.count, "case")
    if not report.complete:
        why = f": {report.reason}" if report.verdict == "fail" else ""
        reached = f"{len(report.cases)} of {selected}"
        line.append(f" (partial run, incomplete after {reached}{why})", "yellow")
    elif not report.selection.whole:
        line.append(f" (partial run of {selected})", "yellow")
    return line


def _outcomes(count: int, outcome: Outcome) -> str:
    if outcome == "known_failure":
        return counted(count, "known failure")
    return f"{count} {outcome.replace('_', ' ')}"
