"""A draft model's layers, whose KV at a position depends on the next token too."""

from functools import partial

from kvconform.cases.registry import EDGES, ON_OFF, case, reaches
from kvconform.ops.drafts import Accept, Propose
from kvconform.protocol import Capability
from kvconform.sim.presets import DRAFT_SHAPES
from kvconform.sim.sim import Sim

SHAPES = list(DRAFT_SHAPES)
reuse_case = partial(case, needs=[Capability.REUSE])


@reaches("hit", "near miss")
@reuse_case("DRAFT-6", "KV-1", shape=SHAPES, block=[1, 4, 16], edge=EDGES)
def prompts_part_just_after_the_shared_tokens(sim: Sim, edge: int) -> None:
    stem = sim.tokens(edge, blocks=4)
    sim.serve("alice", stem + sim.tokens(1, blocks=1))
    with sim.blame("DRAFT-6", "KV-1"):
        sim.serve("bob", stem + sim.tokens(1, blocks=1))


@reaches("hit")
@reuse_case("DRAFT-6", "KV-1", shape=SHAPES, together=ON_OFF)
def two_prompts_go_on_from_one_block(sim: Sim, together: bool) -> None:
    """Alice and bob both compute the stem's last block, each with a different next token."""
    stem = sim.tokens(blocks=2)
    alice = sim.prefill("alice", stem + sim.tokens(1, blocks=3))
    if not together:
        sim.finish(alice)
    with sim.blame("DRAFT-6", "KV-1"):
        bob = sim.serve("bob", stem + sim.tokens(1, blocks=3))
        for name, earlier in ("carol", bob), ("dave", alice):
            sim.serve(name, earlier.tokens)


@reaches("hit", "decode")
@reuse_case("DRAFT-6", "KV-1", shape=SHAPES, edge=EDGES, same_token=ON_OFF)
def next_turn_may_not_go_on_with_the_sampled_token(sim: Sim, edge: int, same_token: bool) -> None:
    """The last entry of a reply was made with a token that was sampled, and never computed."""
    alice = sim.prefill("alice", sim.tokens(blocks=2))
    sim.decode(alice, steps=sim.block + edge)
    sim.sample(alice)
    sim.finish(alice)
    kept = alice.tokens if same_token else alice.tokens[:-1]
    with sim.blame("DRAFT-6", "KV-1"):
        sim.serve("bob", kept + sim.tokens(1, blocks=1))


@reaches("drafts", "hit")
@reuse_case("DRAFT-7", "DRAFT-1", shape=SHAPES, max_drafts=3, accepted=[0, 1, 3])
def draft_layers_are_rewound_with_the_target(sim: Sim, accepted: int) -> None:
    alice = sim.prefill("alice", sim.tokens(-1, blocks=3))
    with sim.blame("DRAFT-7", "KV-1", "KV-2"):
        for _ in range(sim.block):
            sim.sample(alice)
            sim.do(Propose("alice", sim.tokens(3)))
            sim.advance(alice)
            sim.do(Accept("alice", accepted))
        sim.decode(alice)
        sim.finish(alice)
        sim.serve("bob", alice.tokens + sim.tokens(1))


@reaches("hit")
@reuse_case("DRAFT-7", "PART-1", shape=SHAPES, partial=True)
@reuse_case("DRAFT-7", "TIER-1", shape=SHAPES, pages=8, host=[24])
@reuse_case("DRAFT-7", "TIER-1", shape=["eagle"], pages=8, host=[24], scales=[True])
@reuse_case("DRAFT-7", "STORE-1", shape=["eagle"], pages=8, store=[True])
def draft_layers_move_with_the_target(sim: Sim) -> None:
    """A hit copies a partial block, or brings its pages back from a lower tier or a store."""
    prompt = sim.serve("alice", sim.tokens(1, blocks=4)).tokens
    sim.settle()
    if sim.config.has_tiers or sim.config.store:
        sim.leave_room_for(0)
    with sim.blame("DRAFT-7", "KV-1", "KV-2"):
        sim.decode(sim.prefill("bob", prompt[:-2] + sim.tokens(3)))
        if sim.config.has_state:  # A state is kept only near the prompt's end.
            sim.serve("carol", prompt)
