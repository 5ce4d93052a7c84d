"""Keeps the counts of a whole run beside its baseline: `results.py BASELINE REPORT`."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import TypedDict

from kvconform.report import outline
from kvconform.report.files import read_report

BACKENDS = Path(__file__).resolve().parents[1] / "backends"
_KINDS = {"advisory": "passed", "known_failure": "failed"}


class Run(TypedDict):
    version: str
    options: dict[str, str]
    profiles: dict[str, dict[str, int]]
    """How many cases `passed`, `failed`, and were `cut_short` or `unsupported`."""


def runs_of(folder: Path) -> dict[str, Run]:
    """The runs that a folder records, by the path of each one's baseline within the folder."""
    file = folder / "results.json"
    return dict(json.loads(file.read_bytes())["runs"]) if file.exists() else {}


def record(baseline: Path, report_folder: Path) -> None:
    report = read_report(report_folder)
    if not (report.covers_suite and report.verdict == "pass"):
        sys.exit(f"{report_folder} is not a whole run that agrees with {baseline}.")
    profiles = {
        profile: dict(Counter(_KINDS.get(outcome, outcome) for outcome in counts.elements()))
        for profile, counts in outline.by_profile(report).items()
    }
    name, *inside = baseline.resolve().relative_to(BACKENDS).parts
    # A connector's options hold the ports and folders of its servers.
    options = {} if report.connector or name == "servers" else report.options
    run = Run(version=report.implementation.version, options=options, profiles=profiles)
    runs = runs_of(BACKENDS / name) | {"/".join(inside): run}
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(runs[key])}" for key in sorted(runs))
    (BACKENDS / name / "results.json").write_text(f'{{"version": 1, "runs": {{\n{lines}\n}}}}\n')


if __name__ == "__main__":
    record(*map(Path, sys.argv[1:]))
