"""The default run's random walks. They depend on the seed and the declaration, and nothing else."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kvconform.driver.config import Config
from kvconform.driver.errors import Unsupported
from kvconform.driver.fingerprints import digest
from kvconform.fuzz.configs import NEEDS, any_config, random_config
from kvconform.ops.cache import CloseConversation, Probe
from kvconform.ops.drafts import Accept, Propose
from kvconform.ops.requests import Admit, Prefill, Release, Reset, Suspend
from kvconform.ops.stable_random import StableRandom
from kvconform.ops.steps import Revert, Step
from kvconform.ops.transfers import Transfer
from kvconform.ops.walk import Move, Walk
from kvconform.protocol import Declaration
from kvconform.sim.case import Case
from kvconform.sim.loop import Loop
from kvconform.sim.presets import take_config
from kvconform.sim.sim import Sim, simulating

_CLAUSE_BY_PROFILE = {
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
_LENGTH = 40
_MOVES = (
    Admit.draw,
    Prefill.draw,
    Admit.draw_sharers,
    Step.draw,
    Release.draw,
    Release.draw_preemption,
    Probe.draw,
    Revert.draw,
    Release.draw_between_steps_reserved_ahead,
    Accept.draw,
    Suspend.draw,
    Transfer.draw,
    CloseConversation.draw,
    Reset.draw,
)
"""Baselines list these walks, so neither their moves nor their order may change."""
WARM_MOVES = (*_MOVES, Propose.draw_with_any_budget)
_WARM_CASES, _WARM_WALKS_BY_CASE, _WARM_LENGTH = 32, 4, 60
SMALL_POOLS = (4, 5, 6, 8, 11, 16)


class PlannedWalk(NamedTuple):
    random: StableRandom
    config: Config
    moves: Sequence[Move]


def walk_cases() -> Iterator[Case]:
    for profile, clause in _CLAUSE_BY_PROFILE.items():
        for block, count in _WALKS_BY_BLOCK.items():
            case = Case(
                f"random_walks[about={profile},block={block}]",
                (clause,),
                idle_config(block),
                partial(_walks, profile=profile, count=count),
                frozenset(NEEDS[profile]),
                is_random=True,
            )
            yield replace(case, fit=partial(_with_other_block, case))
    for number in range(_WARM_CASES):
        case = Case(
            f"warm_walks[number={number}]",
            ("KV-1",),
            idle_config(),
            partial(_warm_walks, number=number),
            is_random=True,
        )
        yield replace(case, fit=partial(with_declared_block, case))


def idle_config(block: int = 4) -> Config:
    """The configuration of a case's own manager, which stays idle while each walk makes another."""
    return take_config({"block": block, "pages": 2})


def with_declared_block(case: Case, declared: Declaration) -> Case:
    return replace(case, config=idle_config(min(declared.block_sizes or [4])))


def _with_other_block(case: Case, declared: Declaration) -> Case:
    """For a backend that takes none of the usual sizes, its smallest stands in for 4."""
    takes_no_usual_size = not _WALKS_BY_BLOCK.keys() & set(declared.block_sizes or [4])
    return (
        with_declared_block(case, declared)
        if takes_no_usual_size and case.config.block == 4
        else case
    )


def _warm_walks(outer: Sim, number: int) -> None:
    """Take walks in pools so small that a few requests turn them over."""
    walks = []
    for turn in range(_WARM_WALKS_BY_CASE):
        random = StableRandom(digest(outer.subject.seed, "warm", number, turn))
        config = any_config(random, outer.subject.declaration, SMALL_POOLS)
        moves = most_of(WARM_MOVES, random)
        walks.append(PlannedWalk(random, config.with_more_pages(outer.spare_pages), moves))
    take_walks(outer, walks, _WARM_LENGTH)


def _walks(outer: Sim, profile: str, count: int) -> None:
    walks = []
    for number in range(count):
        random = StableRandom(digest(outer.subject.seed, profile, outer.block, number))
        config = random_config(random, profile, outer.block, outer.subject.declaration)
        walks.append(PlannedWalk(random, config.with_more_pages(outer.spare_pages), _MOVES))
    take_walks(outer, walks, _LENGTH)


def take_walks(outer: Sim, walks: Sequence[PlannedWalk], length: int) -> None:
    """Take each walk on a new manager. The case is unsupported if the backend refuses them all."""
    refusals = []
    for random, config, moves in walks:
        try:
            with simulating(Loop(outer.subject, outer.loop.notes), config) as sim:
                walk(sim, random, moves, length)
        except Unsupported as refusal:
            refusals.append(refusal)
    if len(refusals) == len(walks):
        raise refusals[0]


def most_of(moves: Iterable[Move], random: StableRandom) -> list[Move]:
    """Leave out some of the rarer moves at random, so that the others are made more often."""
    return [move for move in moves if move.weight >= 10 or random.chance(0.75)]


def walk(sim: Sim, random: StableRandom, moves: Iterable[Move], length: int) -> None:
    driver, under_way = sim.driver, Walk(sim.driver, random, sim.try_do)
    declared = set(driver.capabilities)
    weights = {m: m.weight for m in moves if declared.issuperset(m.needs) and m.suits(driver)}
    for _ in range(length):
        random.weighted(weights).make(under_way)
