"""Reads a report, and replaces a file at one stroke."""

import os
from pathlib import Path

from pydantic import ValidationError

from kvconform.jsonfiles import UnreadableError, explain, read_json
from kvconform.report.model import Report

_MAX_BYTES = 2**29


class ReportError(Exception):
    """The file cannot be read as a report. The message says why."""


def report_file(path: Path) -> Path:
    """A report is named by its folder, or by its file."""
    return path / "report.json" if path.is_dir() else path


def read_report(path: Path) -> Report:
    file = report_file(path)
    try:
        document = read_json(file, _MAX_BYTES)
        return Report.model_validate(document)
    except UnreadableError as error:
        raise ReportError(f"{file}: {error}.") from None
    except ValidationError as error:
        problems = explain(error, document)
        raise ReportError(f"{file} is no report of version 1: {problems}.") from None


def replace_file(path: Path, text: str) -> None:
    """A reader finds the old file or the new one, never a part of either."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
