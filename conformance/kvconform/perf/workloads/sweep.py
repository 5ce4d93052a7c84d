"""The grid of a sweep: every implementation, under each of its policies, at each capacity."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from kvconform.driver.config import Config, Subject
from kvconform.driver.errors import NoVerdict
from kvconform.perf.workloads.replay import Passes, Replay
from kvconform.perf.workloads.retention import Rule
from kvconform.perf.workloads.settings import Settings
from kvconform.perf.workloads.survey import Survey
from kvconform.protocol import Capability
from kvconform.sim.presets import POLICIES

TURNS = (1, 2, 4)


class Point(NamedTuple):
    impl: str
    subject: Subject
    policy: str | None
    """`None` for an implementation without policies."""
    max_num_turns: int | None
    capacity: int
    config: Config
    retention: Sequence[Rule]


class Grid(NamedTuple):
    capacities: Sequence[int]
    policies: Sequence[str]
    turns: Sequence[int]

    def points(
        self, subjects: Mapping[str, Subject], settings: Settings, survey: Survey
    ) -> Iterator[Point]:
        if any("policy" in text or "max_num_turns" in text for text in settings.assignments):
            raise NoVerdict("a sweep takes these as --policy and --max-num-turns, not from --set.")
        for impl, subject in subjects.items():
            for policy, turns in self._choices(subject):
                chosen = {"policy": policy, "max_num_turns": turns}
                pairs = [f"block_reuse_config.{k}={v}" for k, v in chosen.items() if v is not None]
                assignments = [*settings.assignments, *pairs]
                for capacity in sorted(set(self.capacities)):
                    sized = replace(settings, capacity=capacity, assignments=assignments)
                    config = sized.config(subject, survey)
                    yield Point(impl, subject, policy, turns, capacity, config, sized.retention)

    def _choices(self, subject: Subject) -> Iterator[tuple[str | None, int | None]]:
        declared = subject.declaration.capabilities
        if Capability.POLICIES not in declared:
            yield None, None
            return
        for policy in dict.fromkeys(self.policies):
            if policy == "per_conversation" and Capability.CONVERSATIONS in declared:
                yield from ((policy, turns) for turns in dict.fromkeys(self.turns))
            else:
                yield policy, None


def parse_policies(names: Sequence[str]) -> Sequence[str]:
    """Return the policies that `--policy` names, or all of them if it names none."""
    for name in names:
        if name not in POLICIES:
            raise NoVerdict(f"--policy takes one of {', '.join(POLICIES)}, not {name!r}.")
    return names or POLICIES


def capacities_for(survey: Survey) -> list[int]:
    """Powers of two, up to the first that holds every distinct token of the trace."""
    top = (survey.distinct_tokens - 1).bit_length()
    least = min(top, (survey.longest - 1).bit_length())
    return [2**power for power in range(max(least, top - 4), top + 1)]


def run_sweep(
    points: Iterable[Point], passes: Passes, survey: Survey, *, decode: bool
) -> dict[str, Any]:
    rows = []
    for impl, subject, policy, turns, capacity, config, retention in points:
        totals = Replay(subject, config, retention, check=False, decode=decode).run(passes())
        where = {"impl": impl, "policy": policy, "max_num_turns": turns, "capacity": capacity}
        rows.append(where | asdict(totals) | {"hit_rate": totals.hit_rate})
    return {
        "version": 1,
        "input_tokens": survey.input_tokens,
        "ceiling_tokens": survey.ceiling,
        "results": rows,
    }
