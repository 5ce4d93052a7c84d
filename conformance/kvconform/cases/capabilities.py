"""Stories that test one capability alone. Elsewhere it is tested only with unrelated ones."""

from kvconform.cases.registry import ON_OFF, REUSE, case, reaches
from kvconform.protocol import Capability
from kvconform.sim.sim import Sim


@reaches("hit")
@case(
    "PART-1",
    "PART-2",
    needs=[*REUSE, Capability.PARTIAL_REUSE, Capability.ENABLE_PARTIAL_REUSE],
    partial=ON_OFF,
)
def partial_reuse_follows_its_switch(sim: Sim) -> None:
    prompt = sim.serve("alice", sim.tokens(blocks=3)).tokens
    sim.serve("bob", prompt[:-1] + sim.tokens(2))


@reaches("decode into a new block")
@case("KV-1", "PAGE-1", shape=["compressed-only"], chunk=["short", "whole"])
def compressed_layer_works_alone(sim: Sim) -> None:
    alice = sim.prefill("alice", sim.tokens(2, blocks=3))
    sim.decode(alice, steps=sim.block + 1)
    sim.finish(alice)
    sim.serve("bob", alice.tokens + sim.tokens(1))


@reaches("hit")
@case("KV-1", "REUSE-3", needs=[*REUSE, Capability.PREFILL_ONLY], edge=[0, 1])
def prefill_only_prompt_is_reusable(sim: Sim, edge: int) -> None:
    prompt = sim.serve("alice", sim.tokens(edge, blocks=2), prefill_only=True).tokens
    sim.serve("bob", prompt + sim.tokens(1))


@reaches("eviction")
@case("CALL-1", "KV-1", needs=[*REUSE, Capability.PRIORITIES], pages=8)
def requests_of_all_priorities_share_a_full_pool(sim: Sim) -> None:
    """The order of eviction is judged only under `eviction=lru`."""
    stem = sim.tokens(blocks=1)
    for number, priority in enumerate([100, 0, 35, 100, 0, 80]):
        sim.serve(f"r{number}", stem + sim.tokens(1, blocks=2), priority=priority)


@reaches("eviction")
@case("CALL-2", needs=REUSE, events=[2**16], pages=8)
def events_are_well_formed(sim: Sim) -> None:
    """Only the events' form is checked. To judge their content, the suite needs a probe."""
    for number in range(6):
        prompt = sim.serve(f"r{number}", sim.tokens(1, blocks=2)).tokens
    sim.visit("again", prompt)


@reaches("decode into a new block")
@case("STAT-1", needs=[Capability.STATS], chunk=["short"])
def steps_of_one_request_are_counted(sim: Sim) -> None:
    sim.decode(sim.prefill("alice", sim.tokens(1, blocks=2)), steps=sim.block + 1)
