"""`--retention`: the priorities that a replay gives to its requests. Traces record none."""

from collections.abc import Sequence
from itertools import combinations
from math import inf
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from kvconform.driver.errors import NoVerdict
from kvconform.perf.workloads.schedule import Turn
from kvconform.protocol import RetentionRange


class Rule(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    priority: Annotated[int, Field(ge=0, le=100)]
    seconds: PositiveInt | None = None
    start: NonNegativeInt = 0
    stop: PositiveInt | None = None
    tokens: Literal["prompt", "reply"] = "prompt"
    requests: Literal["all", "parents", "subagents"] = "all"

    def overlaps(self, other: "Rule") -> bool:
        have_requests = "all" in (self.requests, other.requests) or self.requests == other.requests
        have_tokens = self.start < (other.stop or inf) and other.start < (self.stop or inf)
        return have_requests and have_tokens and self.tokens == other.tokens

    def range_for(self, turn: Turn) -> RetentionRange | None:
        if self.requests not in ("all", "subagents" if turn.is_subagent else "parents"):
            return None
        length = turn.prompt.length
        if self.tokens == "reply":
            return RetentionRange(length, None, self.priority, self.seconds)
        if self.start >= length:
            return None
        stop = min(self.stop or length, length)
        return RetentionRange(self.start, stop, self.priority, self.seconds)


def parse_rules(texts: Sequence[str]) -> list[Rule]:
    """Each text is a list of `KEY=VALUE`, with commas."""
    rules = {text: _parse_rule(text) for text in texts}
    for first, second in combinations(rules, 2):
        if rules[first].overlaps(rules[second]):
            raise NoVerdict(f"--retention {first} and {second} are for some of the same tokens.")
    return list(rules.values())


def ranges_for(turn: Turn, rules: Sequence[Rule]) -> list[RetentionRange]:
    ranges = filter(None, (rule.range_for(turn) for rule in rules))
    return sorted(ranges, key=lambda item: item.start)


def _parse_rule(text: str) -> Rule:
    pairs = [pair.partition("=") for pair in text.split(",")]
    given = {key.strip(): value.strip() for key, _, value in pairs}
    if len(given) < len(pairs):
        raise NoVerdict(f"--retention {text}: a key is given twice. Repeat the option instead.")
    try:
        rule = Rule.model_validate(given)
    except ValidationError as error:
        problem, keys = error.errors()[0], ", ".join(Rule.model_fields)
        raise NoVerdict(
            f"--retention {text}: {problem['loc'][0]}: {problem['msg']}. The keys are {keys}."
        ) from None
    if rule.stop is not None and rule.stop <= rule.start:
        raise NoVerdict(f"--retention {text}: stop must lie after start.")
    if rule.tokens == "reply" and (rule.start or rule.stop):
        raise NoVerdict(f"--retention {text}: a reply has one priority, and no start or stop.")
    return rule
