"""The default run's random walks. They depend on the seed and the declaration, and nothing else."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from kvconform.cases.registry import take_config
from kvconform.engine.case import Case
from kvconform.engine.fingerprint import digest
from kvconform.engine.sim import Sim
from kvconform.fuzz.configs import NEEDS, random_config
from kvconform.fuzz.dice import Dice
from kvconform.fuzz.situations import watcher
from kvconform.fuzz.walker import Walker

CLAUSES = {
    "core": "KV-1",
    "reuse": "REUSE-3",
    "policies": "POLICY-3",
    "hybrid": "HYB-2",
    "conversations": "CONV-3",
    "stats": "EVENT-1",
    "connector": "CONN-3",
    "tiers": "TIER-1",
}
_WALKS_BY_BLOCK = {1: 2, 2: 3, 4: 6, 16: 2}
_MOVES = 40


def walk_cases() -> Iterator[Case]:
    for profile, clause in CLAUSES.items():
        for block in _WALKS_BY_BLOCK:
            yield Case(
                f"random_walks[about={profile},block={block}]",
                (clause,),
                take_config({"block": block, "pages": 2}),
                partial(walks, profile=profile),
                frozenset(NEEDS[profile]),
                is_random=True,
            )


def walks(outer: Sim, profile: str, reached: Counter[str] | None = None) -> None:
    """Each walk has a manager of its own. `reached` counts their situations."""
    for number in range(_WALKS_BY_BLOCK[outer.block]):
        dice = Dice(digest(outer.subject.seed, profile, outer.block, number))
        with Sim(
            outer.subject, random_config(dice, profile, outer.block, outer.capabilities)
        ) as sim:
            walker = Walker(sim, None if reached is None else watcher(sim, reached))
            for _ in range(_MOVES):
                walker.make(dice.weighted(walker.weights), dice)
