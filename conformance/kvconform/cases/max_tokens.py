"""Requests that say how many tokens they may generate, for a manager that reserves by that."""

from functools import partial

from kvconform.cases.registry import EDGES, ON_OFF, case, reaches
from kvconform.protocol import Capability, Reason
from kvconform.sim.sim import Sim

limit_case = partial(case, needs=[Capability.MAX_TOKENS])


@reaches("decode into a new block")
@limit_case("PAGE-1", "KV-2", block=[1, 4, 16], edge=EDGES, preempted=ON_OFF, pages=24)
def request_generates_all_of_its_max_tokens(sim: Sim, edge: int, preempted: bool) -> None:
    """Prompt and reply each end inside a block, and together end beside a boundary."""
    stem, limit = sim.tokens(-1, blocks=2), 2 * sim.block + 1 + edge
    sim.serve("earlier", stem)
    alice = sim.prefill("alice", stem, max_tokens=limit)
    bob = sim.prefill("bob", stem + sim.tokens(2), max_tokens=limit)
    sim.decode(alice, bob)
    if preempted:
        alice = sim.resume(sim.preempt(alice), max_tokens=limit - 1)
    sim.overwrite_idle_memory()
    sim.decode(alice, bob, steps=limit - 1)


@reaches("decode")
@limit_case("PAGE-3", "KV-1", reason=["finished", "aborted"], steps=[0, 1, 5], pages=8)
def request_stops_before_its_max_tokens(sim: Sim, reason: Reason, steps: int) -> None:
    """Pages that a request reserved and never wrote must be freed, and must not count as cached."""
    for turn in range(3):
        seq = sim.prefill(f"r{turn}", sim.tokens(1, blocks=1), max_tokens=4 * sim.block)
        sim.decode(seq, steps=steps + turn)
        sim.release(reason, seq)
        sim.serve(f"after-{seq}", seq.tokens + [0] * 2 * sim.block, max_tokens=1)


@reaches("decode into a new block")
@limit_case("PAGE-2", "CALL-1", block=[1, 4], pages=6)
def max_tokens_fill_the_pool_exactly(sim: Sim) -> None:
    """A request that needs more than the pool may be refused, or left to wait."""
    prompt_length = sim.block + 1
    limit = sim.pool_blocks * sim.block - prompt_length
    for surplus in 1, 100 * limit:
        sim.abort(sim.try_prefill("greedy", sim.tokens(prompt_length), max_tokens=limit + surplus))
    sim.decode(sim.prefill("alice", sim.tokens(prompt_length), max_tokens=limit), steps=limit)
