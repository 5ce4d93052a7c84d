"""Walks for each capability that the walks of the older profiles do not draw."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from kvconform.driver.config import Config
from kvconform.driver.errors import Unsupported
from kvconform.driver.fingerprints import digest
from kvconform.fuzz.walks import (
    WARM_MOVES,
    PlannedWalk,
    idle_config,
    take_walks,
    with_declared_block,
)
from kvconform.ops.clock import Wait
from kvconform.ops.drafts import AcceptPath
from kvconform.ops.serving import Fork, UpdateWeights
from kvconform.ops.stable_random import StableRandom
from kvconform.ops.transfers import Transfer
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
_MOVES = (
    *WARM_MOVES,
    *(Fork.draw, AcceptPath.draw, UpdateWeights.draw, Transfer.draw_for_one_rank, Wait.draw),
)
"""Baselines list these walks, so neither their moves nor their order may change."""
_HYBRIDS = ["gemma", "one-window", "mamba-hybrid"]
_WALKS, _LENGTH = 8, 50
_EXTRAS: list[_Arguments] = [{}, {"host": 6}, {"max_drafts": 3}]


def _uneven_groups(random: StableRandom) -> tuple[_Arguments, list[_Arguments]]:
    return {"shape": random.pick(list(UNEVEN_SHAPES)), "partial": False}, _EXTRAS


def _draft_model(random: StableRandom) -> tuple[_Arguments, list[_Arguments]]:
    return {"shape": random.pick(list(DRAFT_SHAPES))}, [*_EXTRAS, {"connector": True}]


def _budget(random: StableRandom) -> tuple[_Arguments, list[_Arguments]]:
    return {"shape": random.pick(list(SIZED_SHAPES)), "budget": random.pick(list(BUDGETS))}, [{}]


def _clock(random: StableRandom) -> tuple[_Arguments, list[_Arguments]]:
    extras: list[_Arguments] = [{}, {"replicas": 2}, {"shape": "one-window"}]
    return {"connector": True, "transfer_timeout": 10}, extras


def _extended_turns(random: StableRandom) -> tuple[_Arguments, list[_Arguments]]:
    chats = {"policy": "per_conversation", "turns": 1 + random.below(3), "drop_extended": True}
    return {"shape": random.pick(_HYBRIDS), **chats}, [{}, {"host": 6}]


def _branches(random: StableRandom) -> tuple[_Arguments, list[_Arguments]]:
    policy = random.pick(["per_request", "per_conversation"])
    return {"shape": random.pick(_HYBRIDS), "policy": policy, "branches": True}, [{}, {"host": 6}]


def _offload_priority(random: StableRandom) -> tuple[_Arguments, list[_Arguments]]:
    tiers = {"host": random.pick([6, 160]), "least_offloaded": random.pick([0, 35, 36])}
    return tiers, [{}, {"shape": "gemma"}, {"disk": 3}]


FEATURES: dict[Capability, Callable[[StableRandom], tuple[_Arguments, list[_Arguments]]]] = {
    Capability.GROUP_BLOCK_SIZES: _uneven_groups,
    Capability.DRAFT_CACHE: _draft_model,
    Capability.BYTE_BUDGET: _budget,
    Capability.CLOCK: _clock,
    Capability.DROP_EXTENDED_TURNS: _extended_turns,
    Capability.WINDOW_BRANCH_SNAPSHOTS: _branches,
    Capability.OFFLOAD_PRIORITY: _offload_priority,
}
"""Each draws the arguments of `take_config`, and gives further ones of which to add one."""
_CLAUSES = "GROUP-1", "DRAFT-6", "BYTE-1", "CLOCK-1", "RETAIN-1", "RETAIN-2", "RETAIN-3"


def config_with(feature: Capability, random: StableRandom, declared: Declaration) -> Config | None:
    """None if the backend has not declared all that was drawn."""
    blocks = (2, 4, 4, 8) if declared.block_sizes is None else sorted(declared.block_sizes)[:3]
    arguments, extras = FEATURES[feature](random)
    arguments |= {"block": random.pick(blocks), "pages": random.pick([7, 9, 13, 160])}
    configs = take_config(arguments | random.pick(extras)), take_config(arguments)
    return next((c for c in configs if c.needs() <= set(declared.capabilities)), None)


def feature_cases() -> Iterator[Case]:
    for feature, clause in zip(FEATURES, _CLAUSES, strict=True):
        name, script = f"feature_walks[about={feature.value}]", partial(_walks, feature=feature)
        case = Case(name, (clause,), idle_config(), script, frozenset([feature]), is_random=True)
        yield replace(case, fit=partial(with_declared_block, case))


def _walks(outer: Sim, feature: Capability) -> None:
    walks = []
    for number in range(_WALKS):
        random = StableRandom(digest(outer.subject.seed, feature.value, number))
        if config := config_with(feature, random, outer.subject.declaration):
            walks.append(PlannedWalk(random, config.with_more_pages(outer.spare_pages), _MOVES))
    if not walks:
        raise Unsupported(f"needs what {feature.value} works with, such as a connector or a tier")
    take_walks(outer, walks, _LENGTH)
