"""When each policy commits."""

from kvconform.cases.registry import BLOCKS, DELAYED_POLICIES, EDGES, ON_OFF, case, reaches
from kvconform.protocol import Capability, Reason
from kvconform.sim.presets import POLICIES
from kvconform.sim.sim import Sim

NEEDS = [Capability.REUSE, Capability.POLICIES]
STEPPED = ["short", "block", "long"]


@reaches("chunked prefill", "hit")
@case("POLICY-1", "POLICY-2", needs=NEEDS, block=BLOCKS, chunk=STEPPED, partial=ON_OFF)
def all_reusable_commits_each_chunk(sim: Sim) -> None:
    alice = sim.admit("alice", sim.tokens(1, blocks=3))
    while alice.remaining:
        sim.advance(alice, count=sim.chunk)
        sim.visit("visitor", alice.tokens[: alice.position] + sim.tokens(2))


@reaches("chunked prefill", "hit")
@case("POLICY-2", "POLICY-3", needs=NEEDS, block=BLOCKS, chunk=STEPPED, policy=DELAYED_POLICIES)
def nothing_is_committed_before_the_final_chunk(sim: Sim) -> None:
    alice = sim.admit("alice", sim.tokens(1, blocks=3))
    while alice.remaining:
        sim.visit("visitor", alice.tokens + sim.tokens(2))
        sim.advance(alice, count=sim.chunk)
    sim.serve("bob", alice.tokens + sim.tokens(1))


@reaches("hit on a live request", "decode")
@case(
    "POLICY-3",
    "KV-2",
    needs=NEEDS,
    block=BLOCKS,
    edge=EDGES,
    policy=POLICIES,
    partial=ON_OFF,
    chunk="long",
)
def whole_prompt_is_reusable_while_its_request_decodes(sim: Sim, edge: int) -> None:
    prompt = sim.tokens(edge, blocks=2)
    alice = sim.prefill("alice", prompt)
    bob = sim.prefill("bob", prompt + sim.tokens(2))
    sim.decode(alice, bob, steps=2)
    sim.serve("carol", prompt + sim.tokens(2))


@reaches("chunked prefill", "near miss")
@case(
    "POLICY-1",
    "POLICY-2",
    needs=NEEDS,
    block=BLOCKS,
    policy=POLICIES,
    reason=["aborted", "preempted"],
    partial=ON_OFF,
)
def cancel_in_mid_prefill(sim: Sim, reason: Reason) -> None:
    alice = sim.admit("alice", sim.tokens(blocks=5))
    sim.advance(alice, count=2 * sim.block + 1)
    sim.release(reason, alice)
    sim.serve("bob", alice.tokens)


@reaches("chunked prefill", "hit")
@case("POLICY-2", "POLICY-3", needs=NEEDS, block=BLOCKS, policy=DELAYED_POLICIES, partial=ON_OFF)
def delayed_commit_builds_on_a_hit(sim: Sim) -> None:
    stem = sim.serve("alice", sim.tokens(1, blocks=2)).tokens
    bob = sim.admit("bob", stem + sim.tokens(blocks=4))
    sim.advance(bob, count=2 * sim.block)
    sim.visit("early", bob.tokens + sim.tokens(2))
    sim.advance(bob)
    sim.serve("late", bob.tokens + sim.tokens(2))


@reaches("hit after eviction")
@case("PAGE-3", "KV-2", needs=NEEDS, block=[4, 32], policy=DELAYED_POLICIES, pages=6)
def commit_with_no_room_for_a_copy_of_the_tail(sim: Sim) -> None:
    alice = sim.prefill("alice", sim.tokens(-2, blocks=sim.pool_blocks))
    sim.decode(alice, steps=2)
    sim.finish(alice)
    sim.try_prefill("bob", alice.tokens)
