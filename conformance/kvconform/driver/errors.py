"""The ways in which a case ends early. They are raised explicitly, so `python -O` keeps them."""

from kvconform.results import Finding, Notes
from kvconform.spec import CLAUSES


class Violation(Exception):
    """The implementation broke a clause."""

    def __init__(self, clause: str, message: str, *, gist: str = "", **details: object) -> None:
        """`gist` tells apart the violations of one clause in a case. It defaults to the request.

        Baselines keep a digest of the gist, so it must hold no page number, step number or wording
        of the suite's.
        """
        super().__init__(f"{clause}: {message}")
        self.finding = Finding(clause, message, {key: str(text) for key, text in details.items()})
        self.gist = gist or self.finding.details.get("request", "").partition(",")[0]
        self.found_as = clause
        """The clause that the check named. A case may blame a more exact one."""

    def raise_or_note(self, notes: Notes) -> None:
        """A MUST ends the case. A SHOULD becomes an advisory, and the case goes on."""
        if CLAUSES[self.finding.clause].level == "SHOULD":
            notes.advise(self.finding)
        elif not self.is_passed_over(notes):
            raise self

    def is_passed_over(self, notes: Notes) -> bool:
        """Note the violation as a symptom, and return whether the case goes on in spite of it."""
        notes.add_symptom(self.found_as, self.gist)
        notes.violations_to_pass -= 1
        return notes.violations_to_pass >= 0


class Unsupported(Exception):
    """The case needs something that the implementation has not declared."""


class NoVerdict(Exception):
    """The adapter is malformed, or the case asks for something that cannot be done."""


class NoRoom(NoVerdict):
    """The manager rightly had no room for a request that the case needs."""


class UnmetPrecondition(NoVerdict):
    """An operation would make a call that is not valid."""
