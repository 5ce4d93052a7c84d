"""Transfers that end in different steps on different ranks."""

from functools import partial
from typing import Any

from kvconform.cases.registry import case, reaches
from kvconform.cases.transfers import occupy_all_idle_memory, start_load
from kvconform.ops.steps import Step
from kvconform.ops.transfers import Transfer
from kvconform.protocol import Capability
from kvconform.sim.sim import Sim

replicated = partial(
    case,
    "REPLICA-2",
    needs=[Capability.REUSE],
    shape=["llama", "gemma"],
    ahead_on=[0, 1],
    connector=True,
    replicas=2,
    pages=12,
)
_TOO_EARLY = "CONN-6", "CONN-7", "KV-1", "KV-2", "REUSE-1"


@reaches("asynchronous load")
@replicated(first="load-ends", last="load-ends", then=["runs", "aborts"])
@replicated(
    first=["load-ends"], last="load-fails", then="runs", traits={"recovers_async_loads": True}
)
@replicated(
    first=["load-fails"],
    last="load-ends",
    then=["runs", "aborts"],
    traits={"recovers_async_loads": True},
)
def load_ends_on_one_rank_first(sim: Sim, ahead_on: int, first: Any, last: Any, then: str) -> None:
    prompt = sim.tokens(2, blocks=4)
    alice = start_load(sim, "alice", prompt, 3)
    sim.do(Transfer("alice", first, ahead_on))
    with sim.blame("REPLICA-2", *_TOO_EARLY):
        for _ in range(2):
            sim.do(Step({"alice": alice.remaining}))
        if then == "aborts":
            sim.abort(alice)
        fillers = occupy_all_idle_memory(sim)
        sim.do(Transfer("alice", last))
        sim.idle()
        sim.abort(*fillers)
        sim.advance(*sim.live.values())
        sim.serve("bob", prompt)


@reaches("save")
@replicated()
def save_ends_on_one_rank_first(sim: Sim, ahead_on: int) -> None:
    sim.release("finished", sim.prefill("alice", sim.tokens(1, blocks=3)), save=True)
    sim.do(Transfer("alice", "save-ends", ahead_on))
    with sim.blame("REPLICA-2", *_TOO_EARLY):
        sim.idle()
        sim.overwrite_idle_memory()
        sim.do(Transfer("alice", "save-ends"))
