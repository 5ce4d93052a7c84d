"""The vocabulary of the cases that check an implementation's parser."""

import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, cast

from kvconform.driver.backend import guarded, validated
from kvconform.driver.config import Subject
from kvconform.driver.errors import NoVerdict, Violation
from kvconform.protocol import Parsed
from kvconform.results import Notes
from kvconform.sim.case import Case

Settings = Mapping[str, Any]
"""Values by dotted path."""

_NOTHING = "nothing"
_NEW_NAMES = {
    "kv_cache_config.secondary_offload_min_priority": (
        "kv_cache_config.cold_tier_offload_min_priority"
    ),
    "kv_cache_config.mamba_state_config.enable_branch_snapshot": (
        "kv_cache_config.block_reuse_config.enable_branch_snapshot"
    ),
}
"""TensorRT-LLM 1.4 leaves these aliases out of a dump, and has their values under the new names."""


@dataclass(frozen=True)
class ParserCase(Case):
    """No manager is made, and the script is given a `Parser`."""

    script: Callable[[Any], None]


def nested(settings: Settings) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for path, value in settings.items():
        *sections, key = path.split(".")
        section = document
        for name in sections:
            section = section.setdefault(name, {})
        section[key] = deepcopy(value)
    return document


def _value_at(values: Any, path: str) -> Any:
    for key in path.split("."):
        values = values.get(key, _NOTHING) if isinstance(values, Mapping) else _NOTHING
    return values


class Parser:
    def __init__(self, subject: Subject, notes: Notes) -> None:
        if not callable(parse := getattr(subject.implementation, "parse", None)):
            raise NoVerdict("the implementation declares config, but has no method parse")
        self._parse = parse
        self._notes = notes

    def expect_values(self, clause: str, given: Settings, expected: Settings) -> None:
        if parsed := self._accepted(clause, given):
            for path, value in expected.items():
                found = _value_at(parsed.values, path)
                if found is _NOTHING and path in _NEW_NAMES:
                    found = _value_at(parsed.values, _NEW_NAMES[path])
                if found != value or isinstance(found, bool) != isinstance(value, bool):
                    self._fail(clause, f"{path} is wrong", given, expected=value, found=found)

    def expect_refusal(self, clause: str, given: Settings, naming: str = "") -> None:
        answer = self._answer(given)
        if isinstance(answer, Parsed):
            self._fail(clause, "the parser accepts what it should refuse", given)
        elif naming not in answer:
            self._fail(clause, f"the refusal does not name {naming}", given, found=answer)

    def expect_warning(self, clause: str, given: Settings, naming: str = "") -> None:
        parsed = self._accepted(clause, given)
        if parsed and not any(naming in warning for warning in parsed.warnings):
            message = f"no warning names {naming}" if naming else "there is no warning"
            self._fail(clause, message, given, found=list(parsed.warnings))

    def _accepted(self, clause: str, given: Settings) -> Parsed | None:
        if isinstance(answer := self._answer(given), Parsed):
            return answer
        self._fail(clause, "the parser refuses what it should accept", given, found=answer)
        return None

    def _answer(self, given: Settings) -> Parsed | str:
        """A string is the message of a refusal."""
        return guarded("parse", self._attempt, nested(given))

    def _attempt(self, llm_args: dict[str, Any]) -> Parsed | str:
        try:
            answer: Parsed = self._parse(llm_args)
        except (ValueError, TypeError) as refusal:
            return str(refusal)
        return cast(Parsed, validated("parse", answer))

    def _fail(self, clause: str, message: str, given: Settings, **details: object) -> None:
        document = json.dumps(nested(given))
        violation = Violation(clause, message, gist=document, given=document, **details)
        violation.raise_or_note(self._notes)
