"""What a run has learnt, kept in a file so that a later one can go on from it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple


class Verdict(NamedTuple):
    outcome: Literal["failed", "hung or crashed", "advisory", "suite error", "passed", "unreached"]
    cases_run: int
    killer: str | None = None
    """The case that killed the mutant, or None if it survived."""


@dataclass
class Records:
    seconds: dict[str, float] = field(default_factory=dict)
    """The CPU time of each case on the original."""
    reach: dict[str, int] = field(default_factory=dict)
    """For each statement, a bit for each case of `seconds` that runs it."""
    verdicts: dict[str, Verdict] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> "Records":
        saved = json.loads(path.read_text("utf-8"))
        reach = {statement: int(bits, 16) for statement, bits in saved["reach"].items()}
        verdicts = {key: Verdict(*values) for key, values in saved["verdicts"].items()}
        return cls(saved["seconds"], reach, verdicts)

    def save(self, path: Path) -> None:
        reach = {statement: hex(bits) for statement, bits in self.reach.items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({**vars(self), "reach": reach}), "utf-8")

    def cases_reaching(self, statement: str) -> set[str]:
        """The cases that run the statement, or all cases if it is newer than these records."""
        if statement not in self.reach:
            return set(self.seconds)
        bits = f"{self.reach[statement]:b}"[::-1]
        return {name for name, bit in zip(self.seconds, bits, strict=False) if bit == "1"}
