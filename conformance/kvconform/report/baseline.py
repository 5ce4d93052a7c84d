"""The baseline file: what is known to fail, and what the implementation had declared by then."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvconform.report.files import replace_file
from kvconform.report.model import DIALECT, Identity

MAX_BYTES = 16 * 2**20
PROBLEMS_SHOWN = 5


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


class Baseline(_Record):
    """The failures that `kvconform run --baseline` expects."""

    version: Literal[1]
    known_failures: list[KnownFailure]
    suite: Identity | None = None
    implementation: Identity | None = None
    options: dict[str, str] | None = None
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
    """A version cannot say which cases are new, and their ids in full would bury the entries."""
    digests: dict[str, list[str]] = {}
    for case in sorted(cases):
        digests.setdefault(_name(case), []).append(_digest(case))
    return {name: " ".join(variants) for name, variants in digests.items()}


def _name(case: str) -> str:
    return case.partition("[")[0]


def _digest(case: str) -> str:
    return hashlib.sha256(case.encode()).hexdigest()[:6]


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
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise BaselineError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB")
        # Given bytes, json finds the encoding: UTF-8, 16 or 32, with or without a byte order mark.
        return json.loads(data, object_pairs_hook=_without_duplicates)
    except FileNotFoundError:
        raise BaselineError("there is no such file. --update-baseline creates it") from None
    except OSError as error:
        raise BaselineError(error.strerror) from None
    except UnicodeDecodeError as error:
        raise BaselineError(f"byte {error.start} is not Unicode text. Save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise BaselineError(f"not valid JSON: {error}") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if (key := _repeated(key for key, _ in pairs)) is not None:
        raise BaselineError(f"the key {key!r} appears twice in one object")
    return dict(pairs)


def _repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _validate(document: object) -> Baseline:
    if not isinstance(document, dict):
        raise BaselineError('it must be an object with "version" and "known_failures"')
    if document.get("version", 1) != 1:
        raise BaselineError(f"this kvconform reads version 1, not {document['version']!r}")
    try:
        baseline = Baseline.model_validate_json(json.dumps(document))
    except ValidationError as error:
        problems = [f"{_place(item['loc'])}: {item['msg']}" for item in error.errors()]
        raise BaselineError("; ".join(problems[:PROBLEMS_SHOWN])) from None
    if (case := _repeated(entry.case for entry in baseline.known_failures)) is not None:
        raise BaselineError(f"the case {case} is listed twice")
    return baseline


def _place(keys: Iterable[int | str]) -> str:
    steps = (f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
    return "".join(steps).lstrip(".") or "the document"
