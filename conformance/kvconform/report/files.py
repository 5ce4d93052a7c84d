"""The files of a `--report` folder."""

import json
import os
from pathlib import Path

from kvconform.report.model import Report

__all__ = ["replace_file", "write_report"]


def write_report(report: Report, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    content = report.model_dump(exclude_defaults=True)
    replace_file(folder / "report.json", json.dumps(content, indent=1) + "\n")


def replace_file(path: Path, text: str) -> None:
    """A reader finds the old file or the new one, never a part of either."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
