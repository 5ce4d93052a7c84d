"""The report as a summary for a pull request."""

import re

from kvconform.report import outline
from kvconform.report.model import Report

_MOST_CLAUSES = 20
_MOST_REMARKS = 20
_MOST_CHARACTERS = 300
"""These limits keep a summary far below the 65,536 characters that GitHub takes in a comment."""


def summary(report: Report) -> str:
    outcomes = outline.columns(report)
    lines = [f"## kvconform: {_text(outline.headline(report))}", ""]
    if report.cases:
        lines.append(_row("profile", *(outcome.replace("_", " ") for outcome in outcomes)))
        lines.append(_row("---", *["---:"] * len(outcomes)))
        for profile, counts in outline.by_profile(report).items():
            lines.append(_row(profile, *(str(counts[outcome]) for outcome in outcomes)))
        lines.append("")
    lines += [f"- {_text(remark)}" for remark in outline.remarks(report)[:_MOST_REMARKS]]
    findings = list(outline.by_clause(report).items())
    for clause, sightings in findings[:_MOST_CLAUSES]:
        case, finding = sightings[0]
        wording, count = report.clauses[clause], outline.counted(len(sightings), "case")
        kind = "advisory" if wording.level == "SHOULD" else case.outcome.replace("_", " ")
        details = {**finding.details, "case": case.id, "rerun": case.rerun}
        block = [finding.message, *(f"{label}: {text}" for label, text in details.items() if text)]
        lines += ["", f"### {clause}: {kind} ({count})", "", wording.text, ""]
        lines += _fenced([line[: 2 * _MOST_CHARACTERS] for line in block])
    if len(findings) > _MOST_CLAUSES:
        lines += ["", f"Also: {', '.join(clause for clause, _ in findings[_MOST_CLAUSES:])}."]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).rstrip() + "\n"


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _text(words: str) -> str:
    """One line in which nothing is markup, a link or a mention."""
    line = " ".join(words.split())[:_MOST_CHARACTERS]
    inert = re.sub(r"[\\`*_\[\]<>&#|~!$]|^[-+=]|(?<=^\d)[.)]", r"\\\g<0>", line)
    return re.sub(r"@|(?<=www)\.|:(?=//)", "\\g<0>\u200b", inert)


def _fenced(lines: list[str]) -> list[str]:
    longest = max((len(run) for line in lines for run in re.findall("`+", line)), default=0)
    fence = "`" * max(3, longest + 1)
    return [f"{fence}text", *lines, fence]
