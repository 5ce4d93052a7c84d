"""The ways in which a case ends early. They are raised explicitly, so `python -O` keeps them."""

from kvconform.results import Finding, Notes
from kvconform.spec import CLAUSES


class Violation(Exception):
    """The implementation broke a clause."""

    def __init__(self, clause: str, message: str, **details: object) -> None:
        super().__init__(f"{clause}: {message}")
        self.finding = Finding(clause, message, {key: str(text) for key, text in details.items()})
        self.found_as = clause
        """The clause that the check named. A case may blame a more exact one."""

    def raise_or_note(self, notes: Notes) -> None:
        """A MUST ends the case. A SHOULD becomes an advisory, and the case goes on."""
        if CLAUSES[self.finding.clause].level == "MUST":
            raise self
        notes.advise(self.finding)


class Unsupported(Exception):
    """The case needs something that the implementation has not declared."""


class NoVerdict(Exception):
    """The adapter is malformed, or the case asks for something that cannot be done."""


class NoRoom(NoVerdict):
    """The manager rightly had no room for a request that the case needs."""
