"""Trees of drafts, and drafts on recurrent models."""

from kvconform.cases.registry import EDGES, case, reaches
from kvconform.cases.scheduling import speculate
from kvconform.ops.drafts import AcceptPath, Propose
from kvconform.protocol import Capability
from kvconform.sim.sim import Sim

TREE = [-1, -1, 0, 1, 1, 2, 4]
"""The parent of each draft, or -1. The tree has three branches.

The KV of every draft but the first has to move if that draft is accepted.
"""
_WRONG = "KV-1", "KV-2", "PAGE-1", "REUSE-1", "HYB-1", "SNAP-2"


@reaches("tree of drafts")
@case(
    "DRAFT-3",
    needs=[Capability.TREE_DRAFTS],
    shape=["llama", "short-window", "sinks", "mamba-hybrid"],
    edge=EDGES,
    draft=[0, 1, 5, 6],
    max_drafts=len(TREE),
    chunk="whole",
    pages=24,
)
def accepted_path_moves_up(sim: Sim, edge: int, draft: int) -> None:
    alice = sim.prefill("alice", sim.tokens(edge, blocks=2))
    with sim.blame("DRAFT-3", *_WRONG):
        for _ in range(2):
            sim.sample(alice)
            sim.do(Propose(alice.name, sim.tokens(len(TREE)), TREE))
            as_proposed = list(alice.tokens)
            sim.advance(alice)
            sim.do(AcceptPath(alice.name, draft))
            sim.overwrite_idle_memory()
        sim.finish(alice)
        sim.serve("follows-the-list", as_proposed + sim.tokens(1))
        sim.serve("follows-the-reply", alice.tokens + sim.tokens(1))


@reaches("drafts")
@case(
    "DRAFT-4",
    shape=["mamba-hybrid", "state-only", "three-kinds"],
    edge=EDGES,
    accepted=[0, 2, 5],
    max_drafts=5,
    chunk="whole",
    pages=24,
)
def state_of_the_last_accepted_token_goes_on(sim: Sim, edge: int, accepted: int) -> None:
    alice = sim.prefill("alice", sim.tokens(edge, blocks=2))
    with sim.blame("DRAFT-4", *_WRONG):
        for turn in range(2):
            proposed = speculate(sim, {alice: accepted})
            sim.decode(alice, steps=sim.block)
            sim.serve(f"follows-the-drafts-{turn}", proposed + sim.tokens(1))
            sim.serve(f"follows-the-reply-{turn}", alice.tokens + sim.tokens(1))
            sim.overwrite_idle_memory()
        sim.decode(alice)


@reaches("drafts")
@case("DRAFT-5", shape=["mamba-hybrid", "state-only"], max_drafts=5, pages=32)
def drafts_past_the_stop_cost_no_snapshot(sim: Sim) -> None:
    """Two replies of one length. The second ends with drafts that cross a block boundary."""
    hits = []
    for name in ("plain", "drafted"):
        seq = sim.prefill(name, sim.tokens(-1, blocks=2))
        sim.decode(seq, steps=sim.block + 1)
        if name == "plain":
            sim.decode(seq)
        else:
            speculate(sim, {seq: 0})
        sim.finish(seq)
        hits.append(sim.serve(f"after-{name}", seq.tokens + sim.tokens(2)).hit or 0)
    sim.expect(
        "DRAFT-5",
        hits[1] >= hits[0],
        "rejected drafts have shortened the next turn's hit",
        expected=f"a hit of {hits[0]}, as without drafts",
        found=f"a hit of {hits[1]}",
    )
