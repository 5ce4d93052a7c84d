"""Reads the kind of each surviving mutant from `survivors.txt`, and ignores the reasons there."""

import re
from pathlib import Path

KINDS = {
    "equivalent": "behaves as the original does",
    "dead": "in code that no call can reach",
    "hidden": "no valid call of the protocol shows it on a CPU",
    "valid": "visible, and allowed by the spec",
    "gap": "visible, and forbidden by the spec",
    "unlabelled": "counted as a gap",
}


class Labels:
    def __init__(self, path: Path) -> None:
        self._exact: dict[str, str] = {}
        self._rules: list[tuple[re.Pattern[str], str]] = []
        label = None
        for number, line in enumerate(path.read_text("utf-8").splitlines(), 1):
            kind = line.partition(": ")[0]
            if not line or line.startswith("#"):
                continue
            if kind in KINDS:
                label = kind
            elif label and line.startswith("  ~ "):
                self._rules.append((re.compile(line.removeprefix("  ~ ")), label))
            elif label and line.startswith("  "):
                self._exact[line.strip()] = label
            else:
                raise SystemExit(f"{path}:{number}: expected `KIND: reason`, or a key below one")

    def kind_of(self, key: str) -> str:
        ruled = (label for pattern, label in self._rules if pattern.search(key))
        return self._exact.get(key.strip()) or next(ruled, "unlabelled")
