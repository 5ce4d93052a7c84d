"""Recurrent requests that begin from nothing, in pages that others have used."""

from kvconform.cases.registry import case, reaches
from kvconform.sim.sim import Sim


@reaches("preemption")
@case(
    "STATE-1",
    traits={"clears_states": True},
    shape=["state-only", "mamba-hybrid"],
    first_chunk=[1, 2, 6],
    pages=9,
)
def first_state_is_zeros(sim: Sim, first_chunk: int) -> None:
    """A first chunk or a prompt of one token looks like a decode step, but has no state yet."""
    sim.abort(*sim.crowd())
    sim.serve("short", sim.tokens(first_chunk))
    for name in ("alice", "bob"):
        prompt = sim.tokens(blocks=2)
        for _ in range(2):
            seq = sim.admit(name, prompt)
            sim.advance(seq, count=first_chunk)
            sim.preempt(seq)
            sim.abort(*sim.crowd())
