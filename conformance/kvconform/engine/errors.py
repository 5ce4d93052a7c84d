"""The ways in which a case ends early. They are raised explicitly, so `python -O` keeps them."""

from typing import Any

from kvconform.results import Finding, Timeline
from kvconform.spec import CLAUSES


class Violation(Exception):
    """The implementation broke a clause."""

    def __init__(self, clause: str, message: str, **details: object) -> None:
        super().__init__(f"{clause}: {message}")
        self.scenario: dict[str, Any] | None = None
        """The operations that led to it."""
        self.timeline: Timeline | None = None
        self.finding = Finding(clause, message, {key: str(text) for key, text in details.items()})

    def raise_or_note(self, advisories: list[Finding]) -> None:
        """A MUST ends the case. A SHOULD becomes an advisory, and the case goes on."""
        if CLAUSES[self.finding.clause].level == "MUST":
            raise self
        advisories.append(self.finding)


class Unsupported(Exception):
    """The case needs something that the implementation has not declared."""


class NoVerdict(Exception):
    """The adapter is malformed, or the case asks for something that cannot be done."""


class Refused(NoVerdict):
    """The manager lawfully had no room for a request that the case needs."""
