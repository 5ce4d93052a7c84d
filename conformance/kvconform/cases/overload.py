"""A scheduler that is left to decide who waits, and must let all finish."""

from kvconform.cases.registry import ON_OFF, case, reaches
from kvconform.ops.steps import Step
from kvconform.protocol import Capability, Reason
from kvconform.sim.sim import Sim


@reaches("no room")
@case(
    "PAGE-7",
    "KV-1",
    traits={"makes_room": True},
    shape=["llama", "one-window", "mamba-hybrid"],
    chunk=["block", "whole"],
    shared=ON_OFF,
    prompt_blocks=[1, 6],
    pages=12,
)
def scheduler_finishes_more_work_than_fits(sim: Sim, shared: bool, prompt_blocks: int) -> None:
    """Each of the requests needs most of the pool at its end, and the suite preempts none."""
    stem = sim.tokens(blocks=1) if shared else []
    length = 8 * sim.block
    for number in range(4):
        own = sim.tokens(1 + number - len(stem), blocks=prompt_blocks)
        sim.try_admit(f"r{number}", stem + own)
    steps_without_a_token = 0
    while sim.live:
        if computed := [seq for seq in sim.live.values() if not seq.remaining]:
            steps_without_a_token = 0
            sim.finish(*(seq for seq in computed if len(seq.tokens) == length))
        if growing := [seq for seq in computed if len(seq.tokens) < length]:
            sim.sample(*growing)
        sim.do(Step({seq.name: sim.chunk or seq.remaining for seq in sim.live.values()}))
        steps_without_a_token += 1
        # That is enough to compute each of them again, a token at a time.
        is_stuck = steps_without_a_token > 4 * length
        message = f"no request has got further in {4 * length} steps, though each would fit alone"
        sim.expect("PAGE-7", not is_stuck, message, requests=", ".join(sim.live))


@reaches("batch")
@case(
    "PAGE-8",
    "KV-1",
    needs=[Capability.REUSE],
    shape=["llama", "mamba-hybrid"],
    reason=["aborted", "preempted"],
)
def request_goes_on_when_the_one_it_waits_for_ends(sim: Sim, reason: Reason) -> None:
    stem = sim.tokens(blocks=6)
    alice = sim.admit("alice", stem + sim.tokens(1))
    sim.advance(alice, count=sim.block)
    bob = sim.admit("bob", stem + sim.tokens(2))
    sim.do(Step({"alice": sim.block, "bob": sim.block}))
    sim.release(reason, alice)
    with sim.blame("PAGE-8", "PAGE-2"):
        sim.advance(bob)
