"""The baseline file: what is known to fail, and what the implementation had declared by then."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvconform.jsonfiles import DIALECT, UnreadableError, explain, read_json
from kvconform.report.files import replace_file
from kvconform.report.model import Identity

MAX_BYTES = 16 * 2**20


class BaselineError(Exception):
    """The file cannot be read or written as a baseline. The message says why."""


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class KnownFailure(_Record):
    case: str
    """The whole id of one case."""
    clause: str
    """The MUST that it violates."""
    reason: str = ""
    """Why that is put up with. It is yours to write, and updates keep it."""
    symptoms: str | None = None
    """A short digest of each of the case's symptoms. Without them, only the clause is compared."""

    def unlisted(self, symptoms: Iterable[str]) -> list[str]:
        """Return the symptoms that this entry does not excuse."""
        if self.symptoms is None:
            return []
        listed = self.symptoms.split()
        return [symptom for symptom in symptoms if _digest(symptom) not in listed]


class Baseline(_Record):
    """The failures that `kvconform run --baseline` expects."""

    version: Literal[1]
    known_failures: list[KnownFailure]
    suite: Identity | None = None
    implementation: Identity | None = None
    impl: str | None = None
    """The `--impl` value."""
    options: dict[str, str | None] | None = None
    """The `--impl-option` values. Null for one of them allows any value, and updates keep it."""
    seed: int | None = None
    capabilities: list[str] = Field(default_factory=list)
    block_sizes: list[int] | None = Field(default_factory=list)
    """The declared block sizes. Null means any."""
    traits: dict[str, list[Any]] = Field(default_factory=dict)
    """Each value that a trait had."""
    suite_cases: dict[str, str] | None = None
    """The cases that the suite had: for each name, a short digest of each variant's id."""

    @cached_property
    def entries(self) -> dict[str, KnownFailure]:
        return {entry.case: entry for entry in self.known_failures}

    def predates(self, case: str) -> bool:
        if self.suite_cases is None:
            return False
        return _digest(case) not in self.suite_cases.get(_name(case), "").split()


def index_cases(cases: Iterable[str]) -> dict[str, str]:
    """Return the value of `suite_cases`, by which a later run can tell which cases are new.

    The suite's version cannot say that, and the ids in full would bury the baseline's entries.
    """
    digests: dict[str, list[str]] = {}
    for case in sorted(cases):
        digests.setdefault(_name(case), []).append(_digest(case))
    return {name: " ".join(variants) for name, variants in digests.items()}


def index_symptoms(symptoms: Iterable[str]) -> str | None:
    return " ".join(sorted(map(_digest, symptoms))) or None


def _name(case: str) -> str:
    return case.partition("[")[0]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]


def read_baseline(path: Path) -> Baseline:
    try:
        return _validate(_parse(path))
    except BaselineError as error:
        raise BaselineError(f"Cannot use the baseline {path}: {error}.") from None


def write_baseline(baseline: Baseline, path: Path) -> None:
    text = json.dumps(baseline.model_dump(), indent=1, ensure_ascii=False) + "\n"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path.resolve(), text)
    except OSError as error:
        raise BaselineError(f"Cannot write the baseline {path}: {error.strerror}.") from None


def json_schema() -> dict[str, Any]:
    """The content of `schemas/baseline.schema.json`."""
    return DIALECT | Baseline.model_json_schema()


def _parse(path: Path) -> object:
    try:
        return read_json(path, MAX_BYTES)
    except UnreadableError as error:
        missing = "there is no such file. --update-baseline creates it"
        raise BaselineError(error if os.path.lexists(path) else missing) from None


def _validate(document: object) -> Baseline:
    if not isinstance(document, dict):
        raise BaselineError('it must be an object with "version" and "known_failures"')
    if document.get("version", 1) != 1:
        raise BaselineError(f"this kvconform reads version 1, not {document['version']!r}")
    try:
        baseline = Baseline.model_validate_json(json.dumps(document))
    except ValidationError as error:
        raise BaselineError(explain(error, document)) from None
    for case, count in Counter(entry.case for entry in baseline.known_failures).items():
        if count > 1:
            raise BaselineError(f"the case {case} is listed twice")
    return baseline
