"""Pools that are sized in bytes. `checks.sizes` judges the sizes as soon as a manager is made."""

from kvconform.cases.registry import case, reaches
from kvconform.protocol import Capability
from kvconform.sim.presets import BUDGETS, SIZED_SHAPES
from kvconform.sim.sim import Sim

ONE_RANK, *UNEQUAL = BUDGETS


@reaches("decode")
@case(
    "BYTE-1",
    "BYTE-2",
    "BYTE-3",
    shape=["llama", "gemma", "two-windows", "deepseek-v4", "eagle", *SIZED_SHAPES],
    block=[4, 16],
    pages=[12, 100],
    budget=ONE_RANK,
)
def all_pages_of_a_budget_can_be_used(sim: Sim) -> None:
    alice = sim.prefill("alice", sim.tokens(1, blocks=1))
    sim.overwrite_idle_memory()
    sim.decode(alice)


@reaches("hit after eviction")
@case("BYTE-4", needs=[Capability.REUSE], shape=["llama", "one-window"], pages=16, budget=UNEQUAL)
def ranks_with_unequal_memory_evict_alike(sim: Sim) -> None:
    prompt = sim.serve("alice", sim.tokens(1, blocks=5)).tokens
    with sim.blame("BYTE-4", "CALL-1", "KV-1"):
        sim.leave_room_for(3)
        sim.serve("bob", prompt)
        sim.serve("carol", prompt)
