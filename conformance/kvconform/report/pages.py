"""The report as one self-contained HTML page, and as a badge."""

from collections import Counter, defaultdict

from jinja2 import Environment, PackageLoader, StrictUndefined

from kvconform.report import outline
from kvconform.report.model import Report
from kvconform.results import Timeline
from kvconform.spec import CLAUSES

_TEMPLATES = Environment(
    loader=PackageLoader("kvconform.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_COLOURS = {"pass": "#2e7d32", "fail": "#c62828", "broken": "#616161", "qualified": "#9a6700"}
_SHADES = 8


def page(report: Report) -> str:
    cited: dict[str, Counter[str]] = defaultdict(Counter)
    for case in report.cases:
        for clause in case.clauses:
            cited[clause][case.outcome] += 1
    findings = outline.by_clause(report)
    return _TEMPLATES.get_template("page.html").render(
        report=report,
        outline=outline,
        colour=_colour(report),
        clauses=[(c, cited[c.id]) for c in CLAUSES.values() if c.id in cited or c.id in findings],
        findings=findings,
        shades=_shades,
    )


def badge(report: Report) -> str:
    message = ", ".join([outline.VERDICTS[report.verdict].lower(), *outline.caveats(report)])
    return _TEMPLATES.get_template("badge.svg").render(message=message, colour=_colour(report))


def _colour(report: Report) -> str:
    is_qualified = report.verdict == "pass" and outline.caveats(report)
    return _COLOURS["qualified" if is_qualified else report.verdict]


def _shades(timeline: Timeline) -> dict[str, int]:
    """A colour for each request, in the order of their appearance."""
    cells = sorted((cell for row in timeline.rows for cell in row.cells), key=lambda c: c.step)
    names = dict.fromkeys(name for cell in cells for name in cell.owners + cell.writers)
    return {name: index % _SHADES for index, name in enumerate(names)}
