"""`--fuzz`: ever new walks, over every move that an implementation supports."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import ceil

from kvconform.driver.config import Subject
from kvconform.driver.errors import Unsupported
from kvconform.driver.fingerprints import digest
from kvconform.fuzz.configs import any_config, with_drafts
from kvconform.fuzz.features import FEATURES, config_with
from kvconform.fuzz.walks import idle_config, most_of, walk, with_declared_block
from kvconform.ops.stable_random import StableRandom
from kvconform.ops.walk import MOVES
from kvconform.sim.case import Case
from kvconform.sim.loop import Failure, Loop
from kvconform.sim.sim import Sim, simulating

SLICE_SECONDS = 10
"""Exploration is cut into cases of this length, so that a hang or a crash costs only one."""

_LENGTH = 90


def slices(seconds: float, workers: int) -> list[tuple[str, float]]:
    """The id and the seconds of each case. There are several for a worker, to spread evenly."""
    rounds = max(4, ceil(seconds / SLICE_SECONDS)) if seconds else 0
    return [(f"exploration[slice={n}]", seconds / rounds) for n in range(rounds * workers)]


def exploration_cases(seconds: float, workers: int) -> Iterator[Case]:
    config = idle_config()
    for number, (name, share) in enumerate(slices(seconds, workers)):
        script = partial(_explore_case, number=number, seconds=share)
        case = Case(name, ("KV-1",), config, script, is_random=True, is_asked_for=True)
        yield replace(case, fit=partial(with_declared_block, case))


def _explore_case(outer: Sim, number: int, seconds: float) -> None:
    seed = digest(outer.subject.seed, number)
    if found := list(explore(outer.subject, seed, seconds, outer.spare_pages)):
        # One bug that is easy to reach must not hide the others.
        frequency = Counter(failure.violation.finding.clause for failure in found)
        raise min(found, key=lambda failure: frequency[failure.violation.finding.clause])


def explore(subject: Subject, seed: int, seconds: float, spare_pages: int = 0) -> Iterator[Failure]:
    deadline, random = time.monotonic() + seconds, StableRandom(seed)
    while time.monotonic() < deadline:
        try:
            any_walk(subject, random, spare_pages)
        except Failure as failure:
            yield failure


def any_walk(subject: Subject, random: StableRandom, spare_pages: int) -> None:
    """Take one walk on a new manager, in any configuration that the subject has declared."""
    config = any_config(random, subject.declaration).with_more_pages(spare_pages)
    config = with_drafts(config, subject.declaration) if random.chance(0.2) else config
    features = [feature for feature in FEATURES if feature in subject.declaration.capabilities]
    if features and random.chance(0.25):
        featured = config_with(random.pick(features), random, subject.declaration)
        config = featured.with_more_pages(spare_pages) if featured else config
    moves = most_of(MOVES, random)
    with suppress(Unsupported), simulating(Loop(subject), config) as sim:
        walk(sim, random, moves, _LENGTH)


def is_exploration(case_id: str) -> bool:
    """Whether this is a case of `--fuzz`, which stops by the clock and so cannot be repeated."""
    return case_id.startswith("exploration[")
