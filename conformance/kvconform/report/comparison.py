"""What has changed between two reports."""

from collections import defaultdict

from kvconform.report import outline
from kvconform.report.model import CaseReport, Report

WORSE, _BETTER, _DIFFERENT = "Worse", "Better", "Different"
_ONLY_OLD, _ONLY_NEW = "Only in the old report", "Only in the new report"
_HEADINGS = WORSE, _BETTER, _DIFFERENT, _ONLY_OLD, _ONLY_NEW
_SEVERITY = {"passed": 0, "advisory": 1, "failed": 2, "known_failure": 2, "error": 2}
_CASES_SHOWN = 20

Changes = dict[str, dict[str, list[str]]]
"""The case ids, by heading and by what they changed from and to."""


def changes(old: Report, new: Report) -> Changes:
    before, after = ({case.id: case for case in report.cases} for report in (old, new))
    found: Changes = defaultdict(lambda: defaultdict(list))
    for name in before | after:
        was, now = before.get(name), after.get(name)
        states = [_state(case) for case in (was, now) if case]
        if not (was and now):
            found[_ONLY_OLD if was else _ONLY_NEW][states[0]].append(name)
        elif states[0] != states[1]:
            found[_direction(was, now)][" -> ".join(states)].append(name)
    return {heading: found[heading] for heading in _HEADINGS if heading in found}


def describe(old: Report, new: Report, found: Changes) -> str:
    lines = [f"old: {outline.headline(old)}", f"new: {outline.headline(new)}"]
    differing = [n for n in ("suite", "options", "seed") if getattr(old, n) != getattr(new, n)]
    if differing:
        lines.append(f"The runs differ in: {', '.join(differing)}.")
    for heading, groups in found.items():
        lines += ["", f"{heading}: {sum(map(len, groups.values()))}"]
        for change, cases in groups.items():
            shown = [] if change in ("passed", "unsupported") else cases[:_CASES_SHOWN]
            lines += [f"  {change}: {len(cases)}", *(f"    {case}" for case in shown)]
            if 0 < len(shown) < len(cases):
                lines.append(f"    and {len(cases) - len(shown)} more")
    return "\n".join(lines if found else [*lines, "", "No case has changed."])


def _outcome(case: CaseReport) -> str:
    """Return the outcome that the case would have without a baseline or `--require`."""
    if case.outcome in ("failed", "known_failure"):
        return "failed" if case.violated else "unsupported"
    return case.outcome


def _state(case: CaseReport) -> str:
    return " ".join([_outcome(case), *(finding.clause for finding in case.findings[:1])])


def _direction(was: CaseReport, now: CaseReport) -> str:
    """A case that has ceased to run is worse than a pass, and no better than a failure."""
    before, after = (_SEVERITY.get(_outcome(case)) for case in (was, now))
    if before is None:
        return WORSE if after == _SEVERITY["failed"] else _BETTER
    if after is None:
        return _DIFFERENT if before == _SEVERITY["failed"] else WORSE
    if after == before:
        return _DIFFERENT
    return WORSE if after > before else _BETTER
