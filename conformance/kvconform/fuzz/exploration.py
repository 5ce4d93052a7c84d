"""`--fuzz`: ever new walks, over every move that an implementation supports."""

import time
from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from math import ceil

from kvconform.configs import take_config
from kvconform.driver.config import Subject
from kvconform.driver.fingerprints import digest
from kvconform.fuzz.configs import NEEDS, random_config
from kvconform.fuzz.walks import walk
from kvconform.ops.stable_random import StableRandom
from kvconform.ops.walk import MOVES
from kvconform.sim.case import Case
from kvconform.sim.loop import Failure, Loop
from kvconform.sim.sim import Sim, simulating

SLICE_SECONDS = 10
"""Exploration is cut into cases of this length, so that a hang or a crash costs only one."""

_BLOCKS = (1, 2, 3, 4, 4, 4, 8, 16)
_LENGTH = 90


def exploration_cases(
    seconds: float, workers: int, sizes: Collection[int] | None
) -> Iterator[Case]:
    # Several short slices each, so that they spread evenly over the workers.
    rounds = max(4, ceil(seconds / SLICE_SECONDS)) if seconds else 0
    config = take_config({"block": min(sizes or _BLOCKS), "pages": 2})
    for number in range(rounds * workers):
        script = partial(_explore_case, number=number, seconds=seconds / rounds)
        yield Case(f"exploration[slice={number}]", ("KV-1",), config, script, is_random=True)


def _explore_case(outer: Sim, number: int, seconds: float) -> None:
    if found := list(explore(outer.subject, digest(outer.subject.seed, number), seconds)):
        # One bug that is easy to reach must not hide the others.
        frequency = Counter(failure.violation.finding.clause for failure in found)
        raise min(found, key=lambda failure: frequency[failure.violation.finding.clause])


def explore(subject: Subject, seed: int, seconds: float) -> Iterator[Failure]:
    """Each walk leaves some moves out, so that the others are made more densely."""
    declared, deadline, random = subject.declaration, time.monotonic() + seconds, StableRandom(seed)
    profiles = [name for name, needs in NEEDS.items() if set(needs) <= set(declared.capabilities)]
    blocks = _BLOCKS if declared.block_sizes is None else sorted(declared.block_sizes)[:3]
    while time.monotonic() < deadline:
        about, block = random.pick(profiles), random.pick(blocks)
        config = random_config(random, about, block, declared.capabilities)
        moves = [move for move in MOVES if move.weight >= 10 or random.chance(0.75)]
        try:
            with simulating(Loop(subject), config) as sim:
                walk(sim, random, moves, _LENGTH)
        except Failure as failure:
            yield failure
