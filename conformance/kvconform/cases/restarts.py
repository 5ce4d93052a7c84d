"""A store that is written by one process and read by another, as after a restart."""

from functools import partial
from pathlib import Path

from kvconform.cases.registry import case, reaches
from kvconform.cases.separation import SHARED
from kvconform.driver.config import Config, Subject
from kvconform.driver.errors import Violation
from kvconform.results import Finding
from kvconform.sim.loop import Failure, Loop
from kvconform.sim.processes import in_another_process
from kvconform.sim.sim import Sim, simulating

_HASH_SEED = 1
"""Engines ask their operators to give all processes on one store the same `PYTHONHASHSEED`."""


def _serve(
    subject: Subject, config: Config, folder: Path | None, prompt: list[int]
) -> int | Finding:
    """Return the prompt's hit on a new manager, or the finding if that manager fails."""
    loop = Loop(subject)
    loop.folder = folder
    loop.stores.has_unseen_writers = True
    try:
        with simulating(loop, config) as sim:
            hit = sim.serve("alice", prompt).hit
            sim.settle()
    except Failure as failure:
        return failure.violation.finding
    return hit or 0


def _hit_in_another_process(sim: Sim, prompt: list[int]) -> int:
    serve = partial(_serve, sim.subject, sim.config, sim.loop.folder, prompt)
    answer = in_another_process(serve, _HASH_SEED)
    if isinstance(answer, Finding):
        raise Violation(answer.clause, answer.message, **answer.details)
    return answer


@reaches("decode")
@case("STORE-1", traits=SHARED, store=True, pages=12, timeout_factor=4)
def store_outlives_the_process_that_wrote_it(sim: Sim) -> None:
    """A key that takes in an address or a random seed matches only within its own process."""
    sim.decode(sim.prefill("bystander", sim.tokens(2)))
    prompt = sim.tokens(2 + 3 * sim.entry_tokens)
    _hit_in_another_process(sim, prompt)
    hit = _hit_in_another_process(sim, prompt)
    if sim.driver.settings.traits.store_granularity:
        least = sim.required_hit(3 * sim.entry_tokens)
        message = "a new process misses what an earlier one has saved, under the same hash seed"
        sim.expect("STORE-1", hit >= least, message, expected=f"a hit of {least}", found=hit)
