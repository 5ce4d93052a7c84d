"""The files of a `--report` folder."""

import json
import os
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kvconform.jsonfiles import UnreadableError, read_json
from kvconform.report.junit import junit
from kvconform.report.markdown import summary
from kvconform.report.model import Report
from kvconform.report.pages import badge, page

_SCENARIO_SUFFIX = ".scenario.json"
_MAX_BYTES = 2**29
_VIEWS = {"junit.xml": junit, "summary.md": summary, "badge.svg": badge, "index.html": page}


class ReportError(Exception):
    """The file cannot be read as a report. The message says why."""


def report_file(path: Path) -> Path:
    """A report is named by its folder, or by its file."""
    return path / "report.json" if path.is_dir() else path


def read_report(path: Path) -> Report:
    file = report_file(path)
    try:
        return Report.model_validate(read_json(file, _MAX_BYTES))
    except UnreadableError as error:
        raise ReportError(f"{file}: {error}.") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise ReportError(f"{file} is no report of version 1: {where}: {first['msg']}.") from None


def write_report(report: Report, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_scenarios(report, folder)
    content = report.model_dump(exclude_defaults=True)
    replace_file(folder / "report.json", json.dumps(content, indent=1) + "\n")
    for name, view in _VIEWS.items():
        replace_file(folder / name, view(report))


def scenario_name(case_id: str) -> str:
    return f"scenarios/{re.sub(r'[^A-Za-z0-9_=-]+', '.', case_id).strip('.')}{_SCENARIO_SUFFIX}"


def scenarios_in(folder: Path) -> list[Path]:
    return list(folder.glob(f"scenarios/*{_SCENARIO_SUFFIX}"))


def write_scenarios(report: Report, folder: Path) -> None:
    """Those of an earlier run go, so that the folder holds this run's failures alone."""
    for stale in scenarios_in(folder):
        stale.unlink()
    for case in report.cases:
        if case.scenario_content is not None:
            (folder / case.scenario).parent.mkdir(exist_ok=True)
            replace_file(folder / case.scenario, _with_a_step_per_line(case.scenario_content))


def _with_a_step_per_line(scenario: dict[str, Any]) -> str:
    fields = {key: json.dumps(value) for key, value in scenario.items() if key != "steps"}
    steps = ",".join(f"\n    {json.dumps(step)}" for step in scenario["steps"])
    head = "".join(f'  "{key}": {value},\n' for key, value in fields.items())
    return f'{{\n{head}  "steps": [{steps}\n  ]\n}}\n'


def replace_file(path: Path, text: str) -> None:
    """A reader finds the old file or the new one, never a part of either."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
