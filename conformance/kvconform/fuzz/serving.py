"""Walks with the moves of the `serving` profile, in one process and in two that must agree."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import zip_longest

from kvconform.driver import events
from kvconform.driver.config import Config, Subject
from kvconform.driver.errors import Unsupported
from kvconform.driver.fingerprints import digest
from kvconform.fuzz.configs import ROOMY, any_config, with_drafts
from kvconform.fuzz.walks import (
    SMALL_POOLS,
    WARM_MOVES,
    PlannedWalk,
    idle_config,
    take_walks,
    walk,
    with_declared_block,
)
from kvconform.ops.drafts import AcceptPath
from kvconform.ops.requests import Admit
from kvconform.ops.serving import Fork, UpdateWeights
from kvconform.ops.stable_random import StableRandom
from kvconform.ops.transfers import Transfer
from kvconform.protocol import Capability
from kvconform.sim.case import Case
from kvconform.sim.loop import Failure, Loop
from kvconform.sim.processes import in_another_process
from kvconform.sim.sim import Sim, simulating

_CLAUSES = {
    Capability.FORK: "FORK-1",
    Capability.TREE_DRAFTS: "DRAFT-3",
    Capability.RECURRENT_DRAFTS: "DRAFT-4",
    Capability.WEIGHT_UPDATES: "WEIGHT-1",
    Capability.REPLICAS: "REPLICA-2",
    Capability.DISAGGREGATED: "DISAGG-1",
    Capability.MAX_TOKENS: "PAGE-1",
}
_MOVES = (
    *WARM_MOVES,
    Fork.draw,
    AcceptPath.draw,
    UpdateWeights.draw,
    Transfer.draw_for_one_rank,
    Admit.draw_from_a_prefill_server,
)
"""Baselines list these walks, so neither their moves nor their order may change."""
_MOVES_WITH_MAX_TOKENS = (*_MOVES, Admit.draw_with_max_tokens)
_WALKS, _LENGTH = 8, 50
_POOLS = (*SMALL_POOLS[2:], ROOMY)


def serving_cases() -> Iterator[Case]:
    config = idle_config()
    cases = [
        Case(
            f"serving_walks[about={capability.value}]",
            (clause,),
            config,
            partial(_walks, about=capability),
            frozenset([capability]),
            is_random=True,
        )
        for capability, clause in _CLAUSES.items()
    ]
    needs = frozenset([Capability.REPLICAS])
    cases.append(
        Case("replicas_agree", ("REPLICA-1",), config, _compare_replicas, needs, timeout_factor=4)
    )
    for case in cases:
        yield replace(case, fit=partial(with_declared_block, case))


def _draw(subject: Subject, about: Capability, spare: int) -> Iterator[tuple[StableRandom, Config]]:
    declared = subject.declaration
    for number in range(_WALKS):
        random = StableRandom(digest(subject.seed, about.value, number))
        config = any_config(random, declared, _POOLS)
        if about in (Capability.TREE_DRAFTS, Capability.RECURRENT_DRAFTS):
            for _ in range(64):
                config = with_drafts(any_config(random, declared, _POOLS), declared)
                if config.max_drafts and (about == Capability.TREE_DRAFTS or config.has_state):
                    break
        if about in (Capability.REPLICAS, Capability.DISAGGREGATED) and not config.store:
            replicas = 2 if about == Capability.REPLICAS else 1
            linked = replace(config, connector=True, replicas=replicas)
            config = linked if linked.needs() <= set(declared.capabilities) else config
        yield random, config.with_more_pages(spare)


def _walks(outer: Sim, about: Capability) -> None:
    moves = _MOVES_WITH_MAX_TOKENS if about == Capability.MAX_TOKENS else _MOVES
    drawn = _draw(outer.subject, about, outer.spare_pages)
    take_walks(outer, [PlannedWalk(random, config, moves) for random, config in drawn], _LENGTH)


def _compare_replicas(outer: Sim) -> None:
    answers = partial(_answers, outer.subject, outer.spare_pages)
    for ours, theirs in zip_longest(*(in_another_process(answers, seed) for seed in (1, 2))):
        message = "two copies, with the hash seeds 1 and 2, answer the same calls differently"
        outer.expect("REPLICA-1", ours == theirs, message, expected=ours, found=theirs)


def _answers(subject: Subject, spare: int) -> list[str]:
    """A line for each hit, grant and page count that the manager gives in the replicas' walks.

    A walk ends silently at a violation, which is for other cases to report.
    """
    lines: list[str] = []

    def observe(event: events.LookedUp | events.Scheduled | events.Measured) -> None:
        match event:
            case events.LookedUp(seq, hit):
                answer = f"{seq} has a hit of {hit}"
            case events.Scheduled(granted):
                answer = f"granted {sorted((seq.name, span) for seq, span in granted.items())}"
            case events.Measured(usages):
                answer = f"{usages}"
        lines.append(f"answer {len(lines)}: {answer}")

    for random, config in _draw(subject, Capability.REPLICAS, spare):
        with suppress(Failure, Unsupported), simulating(Loop(subject), config) as sim:
            sim.driver.watch(observe)
            walk(sim, random, _MOVES, _LENGTH)
    return lines
