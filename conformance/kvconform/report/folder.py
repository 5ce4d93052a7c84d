"""Writes a `--report` folder. It replaces and deletes only what an earlier report has written."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from kvconform.report.files import ReportError, read_report, replace_file
from kvconform.report.junit import junit
from kvconform.report.markdown import summary
from kvconform.report.model import Report
from kvconform.report.pages import badge, page


class _View(NamedTuple):
    render: Callable[[Report], str]
    start: bytes
    """A pattern for how the file begins, by which a later run knows it for a report's."""


_REPORT = "report.json"
_HEADLINE = rb".*: (PASS|FAIL|NO VERDICT)"
_VIEWS = {
    "junit.xml": _View(junit, rb'<testsuites [\s\S]*<testcase classname="run" name="verdict"'),
    "summary.md": _View(summary, rb"## kvconform: " + _HEADLINE),
    "badge.svg": _View(badge, rb'<svg [^>]*aria-label="kvconform: '),
    "index.html": _View(page, rb"<!DOCTYPE html>[\s\S]*<title>kvconform: " + _HEADLINE),
}
_START_BYTES = 2**14


def write_report(report: Report, folder: Path) -> Report:
    """Returns the report with the names that its scenarios got. Raises `OSError`.

    The earlier report goes first, which needs no room. So whatever fails, its verdict is not left.
    """
    _remove_report(folder)
    for name in _REPORT, *_VIEWS:
        if os.path.lexists(folder / name):
            raise FileExistsError(
                f"--report={folder} would replace {folder / name}, which is no part of a report. "
                "Choose another folder."
            )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        report = write_scenarios(report, folder)
        content = report.model_dump(exclude_defaults=True)
        replace_file(folder / _REPORT, json.dumps(content, indent=1) + "\n")
        for name, view in _VIEWS.items():
            replace_file(folder / name, view.render(report))
    except OSError as error:
        _remove_report(folder)
        raise OSError(f"Cannot write the report in {folder}: {error.strerror}.") from error
    return report


def files_of_report(folder: Path) -> list[Path]:
    """The files in this folder that an earlier report has written."""
    files = [folder / name for name, view in _VIEWS.items() if _is_view(folder / name, view)]
    with suppress(ReportError):
        cases = read_report(folder / _REPORT).cases if (folder / _REPORT).is_file() else None
        if cases is not None:
            names = (Path(case.scenario).name for case in cases if case.scenario)
            files += [folder / "scenarios" / name for name in names]
            files.append(folder / _REPORT)
    return [file for file in files if file.is_file()]


def scenario_name(case_id: str, number: int = 1) -> str:
    stem = re.sub(r"[^A-Za-z0-9_=-]+", ".", case_id).strip(".")
    return f"scenarios/{stem}{f'.{number}' if number > 1 else ''}.scenario.json"


def write_scenarios(report: Report, folder: Path) -> Report:
    """Write the failures' scenarios, and return the report with the names of their files.

    A scenario whose name is taken gets a number.
    """
    cases = []
    for case in report.cases:
        if case.scenario_content is not None:
            names = (scenario_name(case.id, number) for number in count(1))
            name = next(name for name in names if not os.path.lexists(folder / name))
            (folder / name).parent.mkdir(exist_ok=True)
            replace_file(folder / name, _with_a_step_per_line(case.scenario_content))
            case = case.model_copy(update={"scenario": name})
        cases.append(case)
    return report.model_copy(update={"cases": cases})


def _remove_report(folder: Path) -> None:
    for file in files_of_report(folder):
        try:
            file.unlink()
        except OSError as error:
            raise OSError(f"Cannot remove {file} of an earlier run: {error.strerror}.") from error


def _is_view(path: Path, view: _View) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(view.start, file.read(_START_BYTES)) is not None


def _with_a_step_per_line(scenario: dict[str, Any]) -> str:
    """The steps of a scenario for a server are its requests."""
    name = "requests" if "requests" in scenario else "steps"
    steps = ",".join(f"\n    {json.dumps(step)}" for step in scenario[name])
    members = [f'  "{key}": {json.dumps(value)}' for key, value in scenario.items() if key != name]
    return "{\n" + ",\n".join([*members, f'  "{name}": [{steps}\n  ]']) + "\n}\n"
