"""What the commands have to say about a file, and the limits at which they give up on one."""

from dataclasses import dataclass

from kvref.config.problem import Severity

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
MAX_VALUES = 100_000


@dataclass(frozen=True)
class Finding:
    severity: Severity
    line: int
    path: str
    message: str


class FileError(Exception):
    """A fault in the file that stops the work on it."""

    exit_status = 1

    def __init__(self, message: str, line: int = 1, path: str = "") -> None:
        super().__init__(message)
        self.finding = Finding("error", line, path, message)


class NoVerdictError(FileError):
    """The file may be fine, but it cannot be read or written, or is over a limit."""

    exit_status = 2


class TemplateError(FileError):
    """The text is not YAML until it is rendered."""


def excerpt(text: str) -> str:
    return text if len(text) <= 60 else text[:57] + "..."
