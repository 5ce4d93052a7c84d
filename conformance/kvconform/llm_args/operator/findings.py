"""What the commands have to say about a file, and the limits at which they give up on one."""

from dataclasses import dataclass
from typing import Literal

from kvref.config.problem import Severity

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
MAX_VALUES = 100_000

Outcome = Literal["valid", "unconfirmed", "no settings", "invalid", "no verdict"]
EXIT_STATUS: dict[Outcome, int] = {
    "valid": 0,
    "unconfirmed": 0,
    "no settings": 0,
    "invalid": 1,
    "no verdict": 2,
}


@dataclass(frozen=True)
class Finding:
    severity: Severity
    line: int
    path: str
    message: str
    outcome: Outcome = "valid"
    """For a warning, the best outcome that the file can still have."""


class FileError(Exception):
    """A fault in the file that stops the work on it."""

    outcome: Outcome = "invalid"

    def __init__(self, message: str, line: int = 1, path: str = "") -> None:
        super().__init__(message)
        self.finding = Finding("error", line, path, message)


class NoVerdictError(FileError):
    """The file may be fine, but it cannot be read or written, or is over a limit."""

    outcome = "no verdict"


class TemplateError(FileError):
    """The text is not YAML until it is rendered."""


def excerpt(text: str) -> str:
    return text if len(text) <= 60 else text[:57] + "..."
