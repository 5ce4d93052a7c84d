"""Records which steps each case of the default run takes on the reference: `steps.py FILE`.

Baselines name cases by their ids, so an id must mean the same steps in every release. Each release
keeps such a file in tests/releases, and the tests hold the present cases to all of them.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from hashlib import sha256
from pathlib import Path
from typing import Any
from unittest.mock import patch

from kvconform.catalog import catalog
from kvconform.driver.config import Config
from kvconform.gate.subjects import load_subject
from kvconform.ops.base import Op
from kvconform.ops.steps import Step
from kvconform.runner import run_case
from kvconform.sim.loop import Loop

_LATER_LAYER_DEFAULTS = (
    ", scales=False, tokens_per_block=0, is_cached=True, is_draft=False, heads=1"
)
"""Fields that `Layer` gained after the first digests. At these defaults they are not hashed."""


class Recording:
    """A hash of the configuration of each manager of a case, and of each operation on them."""

    def __init__(self) -> None:
        self._hash = sha256()

    def add(self, value: Config | Op) -> None:
        """A field that has its default is left out, so that later releases can add some."""
        given = {
            field.name: getattr(value, field.name)
            for field in fields(value)
            if getattr(value, field.name) != field.default
        }
        if "tokens" in given:
            given["tokens"] = list(given["tokens"])
        text = f"{type(value).__name__} {given}".replace(_LATER_LAYER_DEFAULTS, "")
        self._hash.update(text.encode())

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()[:8]


@contextmanager
def recording() -> Iterator[Recording]:
    record, start, do = Recording(), Loop.start, Loop.do

    def recorded_start(loop: Loop, config: Config, name: str = "") -> Any:
        record.add(config)
        return start(loop, config, name)

    def recorded_do(loop: Loop, op: Op) -> Any:
        # The checks ask for empty steps of their own, which are no part of a case.
        if not (isinstance(op, Step) and not op.wanted):
            record.add(op)
        return do(loop, op)

    with patch.object(Loop, "start", recorded_start), patch.object(Loop, "do", recorded_do):
        yield record


def main(file: Path) -> None:
    reference, digests = load_subject("kvref"), {}
    for case in catalog():
        if case.is_thorough or case.profile == "config":
            continue
        with recording() as record:
            result = run_case(case, reference)
        if result.outcome in ("passed", "cut_short"):
            digests[case.id] = record.digest
    file.write_text(json.dumps(digests, indent=0) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
