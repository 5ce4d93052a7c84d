"""`--fuzz`: a Hypothesis state machine over every move that an implementation supports."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from math import ceil

from kvconform.cases.registry import take_config
from kvconform.engine.case import Case
from kvconform.engine.errors import Violation
from kvconform.engine.fingerprint import digest
from kvconform.engine.sim import Sim
from kvconform.engine.subject import Subject
from kvconform.fuzz.configs import NEEDS, random_config
from kvconform.fuzz.dice import Dice
from kvconform.fuzz.walker import MOVES, Walker
from kvconform.scenario.format import Step

Watch = Callable[[Sim], Callable[[Step], None]]

SLICE_SECONDS = 10
"""Exploration is cut into cases of this length, so that a hang or a crash costs only one."""

_BLOCKS = (1, 2, 3, 4, 4, 4, 8, 16)
_MOVES_PER_RULE = 6


def exploration_cases(
    seconds: float, workers: int, block_sizes: Collection[int] | None
) -> Iterator[Case]:
    # Several short slices each, so that they spread evenly over the workers.
    rounds = max(4, ceil(seconds / SLICE_SECONDS)) if seconds else 0
    config = take_config({"block": min(block_sizes or _BLOCKS), "pages": 2})
    for number in range(rounds * workers):
        script = partial(_explore_case, number=number, seconds=seconds / rounds)
        yield Case(f"exploration[slice={number}]", ("KV-1",), config, script, is_random=True)


def _explore_case(outer: Sim, number: int, seconds: float) -> None:
    found = explore(outer.subject, digest(outer.subject.seed, number), seconds)
    if found:
        # One bug that is easy to reach must not hide the others.
        frequency = Counter(violation.finding.clause for violation in found)
        raise min(found, key=lambda violation: frequency[violation.finding.clause])


def explore(
    subject: Subject, seed: int, seconds: float, watch: Watch | None = None
) -> list[Violation]:
    """Hypothesis picks the rules, and turns some off in each run. Shrinking is left to the suite,
    whose shrinker works on scenario steps and so serves the default run's walks too."""
    import hypothesis
    from hypothesis import stateful
    from hypothesis import strategies as st

    declared = subject.declaration
    profiles = [name for name, needs in NEEDS.items() if set(needs) <= set(declared.capabilities)]
    blocks = _BLOCKS if declared.block_sizes is None else sorted(declared.block_sizes)[:3]
    deadline, found = time.monotonic() + seconds, []
    runs = count()  # Hypothesis favours small and repeated numbers, and configurations must vary.
    entropy = st.integers(0, 2**64 - 1)

    class Machine(stateful.RuleBasedStateMachine):
        def __init__(self) -> None:
            super().__init__()
            self.walker: Walker | None = None
            self.open = ExitStack()

        @stateful.initialize(
            about=st.sampled_from(profiles), block=st.sampled_from(blocks), n=entropy
        )
        def create(self, about: str, block: int, n: int) -> None:
            def start() -> None:
                config = random_config(
                    Dice(digest(n, seed, next(runs))), about, block, declared.capabilities
                )
                sim = self.open.enter_context(Sim(subject, config))
                self.walker = Walker(sim, watch(sim) if watch else None)

            if time.monotonic() < deadline:
                self.attempt(start)

        def play(self, move: str, n: int) -> None:
            """The rule's own move where it is possible, then a few more in the usual mix."""
            dice = Dice(n)
            for turn in range(_MOVES_PER_RULE):
                if walker := self.walker:
                    name = (
                        move
                        if not turn and move in walker.weights
                        else dice.weighted(walker.weights)
                    )
                    self.attempt(partial(walker.make, name, dice))

        def attempt(self, action: Callable[[], None]) -> None:
            try:
                action()
            except Violation as violation:
                self.walker = None
                self.open.__exit__(Violation, violation, None)
                found.append(violation)

        def teardown(self) -> None:
            self.attempt(self.open.close)

    for move in MOVES:

        def rule(machine: Machine, n: int, move: str = move) -> None:
            machine.play(move, n)

        rule.__name__ = move
        setattr(Machine, move, stateful.rule(n=entropy)(rule))
    settings = hypothesis.settings(
        max_examples=20,
        stateful_step_count=15,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    for round_ in count():
        if time.monotonic() >= deadline:
            break
        seeded = hypothesis.seed(digest(seed, round_))(Machine)
        stateful.run_state_machine_as_test(seeded, settings=settings)
    return found
