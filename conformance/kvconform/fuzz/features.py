"""Walks that are each about one capability which the other walks do not use."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from kvconform.driver.config import Config
from kvconform.driver.errors import Unsupported
from kvconform.driver.fingerprints import digest
from kvconform.fuzz.configs import ROOMY
from kvconform.fuzz.walks import (
    WARM_MOVES,
    PlannedWalk,
    idle_config,
    take_walks,
    with_declared_block,
)
from kvconform.ops.cache import CloseConversation
from kvconform.ops.clock import Wait
from kvconform.ops.drafts import AcceptPath
from kvconform.ops.requests import Admit, Prefill, Release, Suspend
from kvconform.ops.serving import Fork, UpdateWeights
from kvconform.ops.stable_random import StableRandom
from kvconform.ops.steps import Step
from kvconform.ops.transfers import Transfer
from kvconform.ops.walk import Move
from kvconform.protocol import Capability, Declaration
from kvconform.sim.case import Case
from kvconform.sim.presets import (
    BUDGETS,
    DRAFT_SHAPES,
    SIZED_SHAPES,
    UNEVEN_SHAPES,
    take_config,
)
from kvconform.sim.sim import Sim

_Arguments = dict[str, Any]
_Drawn = tuple[_Arguments, list[_Arguments]]
"""Arguments for `take_config`, and optional extras, of which a walk adds one."""
_MOVES = (
    *WARM_MOVES,
    Fork.draw,
    AcceptPath.draw,
    UpdateWeights.draw,
    Transfer.draw_for_one_rank,
    Wait.draw,
)
"""Baselines list these walks, so neither their moves nor their order may change."""
_TURNS = Prefill.draw_turn, Release.draw, Suspend.draw, CloseConversation.draw
"""Mostly whole requests, which fill the tiers and make long conversations."""
_HYBRIDS = ["gemma", "one-window", "mamba-hybrid"]
_WALKS, _LENGTH = 8, 50
_EXTRAS: list[_Arguments] = [{}, {"host": 6}, {"max_drafts": 3}]


def _uneven_groups(random: StableRandom) -> _Drawn:
    return {"shape": random.pick(list(UNEVEN_SHAPES)), "partial": False}, _EXTRAS


def _draft_model(random: StableRandom) -> _Drawn:
    return {"shape": random.pick(list(DRAFT_SHAPES))}, [*_EXTRAS, {"connector": True}]


def _budget(random: StableRandom) -> _Drawn:
    return {"shape": random.pick(list(SIZED_SHAPES)), "budget": random.pick(list(BUDGETS))}, [{}]


def _clock(random: StableRandom) -> _Drawn:
    extras: list[_Arguments] = [{}, {"replicas": 2}, {"shape": "one-window"}]
    return {"connector": True, "transfer_timeout": 10}, extras


def _extended_turns(random: StableRandom) -> _Drawn:
    chats = {"policy": "per_conversation", "turns": 1 + random.below(3), "drop_extended": True}
    return {"shape": random.pick(_HYBRIDS), **chats}, [{}, {"host": 6}]


def _branches(random: StableRandom) -> _Drawn:
    policy = random.pick(["per_request", "per_conversation"])
    return {"shape": random.pick(_HYBRIDS), "policy": policy, "branches": True}, [{}, {"host": 6}]


def _offload_priority(random: StableRandom) -> _Drawn:
    tiers = {"host": random.pick([6, ROOMY]), "least_offloaded": random.pick([0, 35, 36])}
    return tiers, [{}, {"shape": "gemma"}, {"disk": 3}]


def _any_shape(random: StableRandom) -> _Drawn:
    return {}, [{}, {"shape": "gemma"}, {"shape": "mamba-hybrid"}, {"host": 6}]


def _disk_copies(random: StableRandom) -> _Drawn:
    copies = {
        "pages": 5,
        "disk": random.pick([6, 24]),
        "keep_copy": True,
        "protected": random.pick([0.25, 1.0]),
    }
    both = {"host": 2, "write_through": True}
    return copies, [{}, both, both | {"keep_copy": False}, both | {"shape": "gemma"}]


class Feature(NamedTuple):
    clause: str
    draw: Callable[[StableRandom], _Drawn]
    moves: tuple[Move, ...] = _MOVES


FEATURES = {
    Capability.GROUP_BLOCK_SIZES: Feature("GROUP-1", _uneven_groups),
    Capability.DRAFT_CACHE: Feature("DRAFT-6", _draft_model),
    Capability.BYTE_BUDGET: Feature("BYTE-1", _budget),
    Capability.CLOCK: Feature("CLOCK-1", _clock),
    Capability.DROP_EXTENDED_TURNS: Feature("RETAIN-1", _extended_turns, _TURNS),
    Capability.WINDOW_BRANCH_SNAPSHOTS: Feature("RETAIN-2", _branches, _TURNS),
    Capability.OFFLOAD_PRIORITY: Feature("RETAIN-3", _offload_priority),
    Capability.RETENTION_RANGES: Feature(
        "RETAIN-4", _any_shape, (*_MOVES, Admit.draw_with_retention, Wait.draw_for_priorities)
    ),
    Capability.DISK_COPIES: Feature(
        "RETAIN-7", _disk_copies, (*_TURNS, Admit.draw_sharers, Step.draw)
    ),
}


def config_with(feature: Capability, random: StableRandom, declared: Declaration) -> Config | None:
    """Draw a configuration with this feature. Return None if the backend cannot take it."""
    blocks = (2, 4, 4, 8) if declared.block_sizes is None else sorted(declared.block_sizes)[:3]
    arguments, extras = FEATURES[feature].draw(random)
    arguments = {"block": random.pick(blocks), "pages": random.pick([7, 9, 13, ROOMY])} | arguments
    configs = take_config(arguments | random.pick(extras)), take_config(arguments)
    return next((c for c in configs if c.needs() <= set(declared.capabilities)), None)


def feature_cases() -> Iterator[Case]:
    for feature, (clause, _, _) in FEATURES.items():
        name, script = f"feature_walks[about={feature.value}]", partial(_walks, feature=feature)
        case = Case(name, (clause,), idle_config(), script, frozenset([feature]), is_random=True)
        yield replace(case, fit=partial(with_declared_block, case))


def _walks(outer: Sim, feature: Capability) -> None:
    walks, moves = [], FEATURES[feature].moves
    for number in range(_WALKS):
        random = StableRandom(digest(outer.subject.seed, feature.value, number))
        if config := config_with(feature, random, outer.subject.declaration):
            walks.append(PlannedWalk(random, config.with_more_pages(outer.spare_pages), moves))
    if not walks:
        raise Unsupported(f"needs what {feature.value} works with, such as a connector or a tier")
    take_walks(outer, walks, _LENGTH)
