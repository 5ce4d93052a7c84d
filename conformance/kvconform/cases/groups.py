"""Groups whose blocks differ in size, and a group that is never cached."""

from functools import partial

from kvconform.cases.registry import EDGES, REUSE, case, reaches
from kvconform.sim.presets import UNEVEN_SHAPES
from kvconform.sim.sim import Sim

SHAPES = list(UNEVEN_SHAPES)
group_case = partial(case, partial=False)


@reaches("decode into a new block")
@group_case("GROUP-1", "KV-2", shape=SHAPES, block=[4, 16], chunk=["short", "whole"])
def neighbours_grow_through_blocks_of_every_size(sim: Sim) -> None:
    alice = sim.admit("alice", sim.tokens(1, blocks=3))
    bob = sim.admit("bob", sim.tokens(-1, blocks=2))
    sim.advance(alice, bob)
    sim.overwrite_idle_memory()
    sim.decode(alice, bob, steps=sim.block + 1)


@reaches("hit", "near miss")
@group_case("GROUP-1", "KV-1", needs=REUSE, shape=SHAPES, block=[4, 16], quarters=[1, 2, 3])
def prompts_part_inside_the_largest_block(sim: Sim, quarters: int) -> None:
    """Where the prompts part, they share some of the small blocks, but not the large one."""
    alice = sim.serve("alice", sim.tokens(1, blocks=4))
    shared = 3 * sim.block + quarters * sim.block // 4
    with sim.blame("GROUP-1", "KV-1", "REUSE-1", "HYB-2"):
        bob = sim.prefill("bob", alice.tokens[:shared] + sim.tokens(1, blocks=2))
        sim.decode(bob)
        sim.finish(bob)
        for name, earlier in ("carol", bob), ("dave", alice):
            sim.serve(name, earlier.tokens + sim.tokens(1))


@reaches("hit after eviction")
@group_case("GROUP-1", "KV-1", needs=REUSE, shape=SHAPES, pages=10, taken=[5, 7])
def groups_lose_their_blocks_at_different_times(sim: Sim, taken: int) -> None:
    prompt = sim.serve("alice", sim.tokens(1, blocks=5)).tokens
    sim.abort(sim.filler(taken))
    for turn in range(2):
        sim.serve(f"again-{turn}", prompt)


@reaches("hit on a live request")
@group_case("GROUP-2", "KV-2", needs=REUSE, shape=["uncached-window"], edge=EDGES)
def uncached_group_leaves_the_hit_whole(sim: Sim, edge: int) -> None:
    alice = sim.prefill("alice", sim.tokens(edge, blocks=4))
    with sim.blame("GROUP-2", "HYB-2", "KV-1", "KV-2"):
        bob = sim.prefill("bob", alice.tokens[: 3 * sim.block] + sim.tokens(2))
        sim.decode(alice, bob, steps=sim.block)
