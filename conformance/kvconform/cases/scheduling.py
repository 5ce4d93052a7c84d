"""Draft tokens, reserving ahead, and reverting."""

from kvconform.cases.registry import EDGES, ON_OFF, case, reaches
from kvconform.cases.transfers import start_load
from kvconform.driver.state import Seq
from kvconform.ops.drafts import Accept, Propose
from kvconform.ops.steps import Append, Reserve, Revert, Run
from kvconform.protocol import Capability, Reason
from kvconform.sim.presets import POLICIES
from kvconform.sim.sim import Sim

REWINDABLE = ["llama", "short-window", "two-windows", "sinks", "deepseek-v4"]
SHAPES = ["llama", "short-window", "two-windows", "mamba-hybrid"]
SLIDING = ["mamba-hybrid", "state-only", "gemma"]


def speculate(sim: Sim, accepted: dict[Seq, int]) -> list[int]:
    """Run one step with drafts, and accept the given number for each request.

    Return the last request's tokens as they were with all of its drafts.
    """
    sim.sample(*accepted)
    for seq in accepted:
        sim.do(Propose(seq.name, sim.tokens(sim.config.max_drafts)))
    proposed = list(seq.tokens)
    sim.advance(*accepted)
    for seq, count in accepted.items():
        sim.do(Accept(seq.name, count))
    return proposed


@reaches("drafts")
@case("DRAFT-1", "KV-1", shape=REWINDABLE, max_drafts=[1, 3, 9], policy=POLICIES[:2])
@case("DRAFT-1", "KV-1", block=[1, 16], max_drafts=[5], pages=96)
@case("DRAFT-1", "CONN-3", shape=REWINDABLE[:2], max_drafts=[5], connector=[True])
@case("DRAFT-1", "CONN-6", needs=[Capability.REUSE], max_drafts=5, connector=True, loading=[True])
def rejected_drafts_are_rewound_across_every_edge(sim: Sim, loading: bool = False) -> None:
    if loading:
        start_load(sim, "loader", sim.tokens(1, blocks=3), 2)
    alice, bob = (sim.prefill(name, sim.tokens(-2, blocks=3)) for name in ("alice", "bob"))
    most = sim.config.max_drafts
    with sim.blame("DRAFT-1", "PAGE-1", "PAGE-4"):
        for count in (0, 0, 0, most, 1, most - 1, 0):
            speculate(sim, {alice: count, bob: most - count})
            sim.driver.usage()
        sim.overwrite_idle_memory()
        sim.decode(alice, bob)


@reaches("drafts")
@case("DRAFT-1", shape=REWINDABLE[:2], computed=[0, 1, 3], max_drafts=5)
def step_has_room_for_only_some_drafts(sim: Sim, computed: int) -> None:
    """The step computes only some drafts, so more drafts are rejected than ever had KV."""
    alice = sim.prefill("alice", sim.tokens(-1, blocks=2))
    with sim.blame("DRAFT-1", "CALL-2", "KV-1", "PAGE-1"):
        for accepted in (0, min(1, computed)):
            sim.sample(alice)
            sim.do(Propose(alice.name, sim.tokens(sim.config.max_drafts)))
            sim.advance(alice, count=1 + computed)
            sim.do(Accept(alice.name, accepted))
        sim.decode(alice, steps=2)


@reaches("drafts", "hit on a reply")
@case(
    "DRAFT-2",
    "REUSE-6",
    needs=[Capability.REUSE],
    shape=REWINDABLE[:2],
    max_drafts=6,
    accepted=[0, 2, 6],
    partial=ON_OFF,
)
def only_accepted_drafts_become_reusable(sim: Sim, accepted: int) -> None:
    alice = sim.prefill("alice", sim.tokens(-2, blocks=2))
    proposed = speculate(sim, {alice: accepted})
    sim.decode(alice, steps=sim.block)
    with sim.blame("DRAFT-2", "REUSE-1", "KV-1"):
        sim.serve("follows-the-drafts", proposed + sim.tokens(1))
    sim.finish(alice)
    sim.serve("follows-the-reply", alice.tokens + sim.tokens(1))


@reaches("hit")
@case(
    "DRAFT-2",
    "PAGE-3",
    needs=[Capability.REUSE],
    shape=REWINDABLE[:2],
    max_drafts=6,
    computed=[0, 2, 7],
    reason=["aborted", "finished"],
)
def request_ends_with_drafts_pending(sim: Sim, computed: int, reason: Reason) -> None:
    alice = sim.prefill("alice", sim.tokens(-1, blocks=2))
    sim.sample(alice)
    sim.do(Propose("alice", sim.tokens(sim.config.max_drafts)))
    proposed = list(alice.tokens)
    if computed:
        sim.advance(alice, count=computed)
    sim.release(reason, alice)
    with sim.blame("DRAFT-2", "REUSE-1", "REUSE-6", "KV-1"):
        sim.serve("follows-the-drafts", proposed + sim.tokens(1))


@reaches("drafts")
@case("PAGE-2", "DRAFT-1", block=[4, 16], max_drafts=3, pages=4)
def drafts_reach_the_end_of_the_pool(sim: Sim) -> None:
    speculate(sim, {sim.prefill("alice", sim.tokens(-4, blocks=sim.pool_blocks)): 1})


@reaches("drafts")
@case("PAGE-1", "DRAFT-1", shape=REWINDABLE[:2], max_drafts=3, max_seq_len=[16, 17, 19])
def drafts_reach_the_longest_length(sim: Sim) -> None:
    prompt = sim.tokens(sim.config.llm_args["max_seq_len"] - sim.config.max_drafts - 1)
    speculate(sim, {sim.prefill("alice", prompt): 1})


@reaches("step reserved ahead", "prefill beside decode")
@case(
    "AHEAD-1",
    "KV-1",
    needs=[Capability.RUN_AHEAD],
    shape=SHAPES,
    policy=POLICIES[:2],
    connector=ON_OFF,
    pages=32,
)
def next_step_is_reserved_before_this_one_has_run(sim: Sim) -> None:
    """A newcomer in each step takes whatever pages the reservation ahead has let go."""
    alice = sim.admit("alice", sim.tokens(1, blocks=4))
    sim.do(Reserve({alice.name: sim.block + 1}))
    with sim.blame("AHEAD-1", "PAGE-1", "KV-2"):
        for number in range(10):
            if not alice.remaining:
                sim.sample(alice)
            newcomer = sim.admit(f"newcomer-{number}", sim.tokens(1))
            sim.do(Reserve({alice.name: sim.block + 1, newcomer.name: 1}))
            sim.do(Run())
        sim.do(Run())
    sim.advance(alice)
    sim.serve("bob", alice.tokens + sim.tokens(1))


@reaches("step reserved ahead", "chunked prefill")
@case(
    "HYB-3",
    "AHEAD-1",
    needs=[Capability.RUN_AHEAD],
    shape=SLIDING,
    blocks=[2, 3],
    snapshots="none",
    pages=40,
)
def long_prefill_is_always_a_step_ahead(sim: Sim, blocks: int) -> None:
    """Chunks of several blocks leave gaps in a table of states."""
    alice = sim.admit("alice", sim.tokens(1, blocks=10 * blocks))
    for _ in range(32):
        sim.do(Reserve({alice.name: blocks * sim.block}))
        if len(sim.driver.pending) > 1:
            sim.do(Run())


@reaches("step reserved ahead")
@case("AHEAD-1", "PAGE-2", needs=[Capability.RUN_AHEAD], left=[1, 2, 5], pages=4)
def request_fills_the_pool_a_step_ahead(sim: Sim, left: int) -> None:
    """Alice's last token takes the pool's last slot, while the step before has yet to run."""
    alice = sim.admit("alice", sim.tokens(-left, blocks=sim.pool_blocks))
    sim.do(Reserve({alice.name: alice.remaining}))
    for _ in range(left):
        if not alice.remaining:
            sim.sample(alice)
        sim.do(Reserve({alice.name: alice.remaining}))
        sim.do(Run())
    sim.do(Run())
    sim.advance(alice)


@reaches("step reserved ahead", "hit on a live request")
@case(
    "KV-2", "AHEAD-1", needs=[Capability.RUN_AHEAD, Capability.REUSE], edge=EDGES, alike=[1, 2, 4]
)
def twins_part_ways_a_step_ahead(sim: Sim, edge: int, alike: int) -> None:
    """The twins' replies share `alike` tokens, which end inside a block or at its end."""
    prompt = sim.prefill("earlier", sim.tokens(edge, blocks=2)).tokens
    twins = [sim.admit(name, prompt) for name in ("alice", "bob")]
    sim.do(Reserve({seq.name: seq.remaining for seq in twins}))
    for step in range(alike + 2):
        tokens = sim.tokens(1) * 2 if step < alike else sim.tokens(2)
        if not any(seq.remaining for seq in twins):
            sim.do(Append({seq.name: token for seq, token in zip(twins, tokens, strict=True)}))
        sim.do(Reserve({seq.name: seq.remaining for seq in twins if seq.remaining}))
        sim.do(Run())
        if step == alike - 1:  # With no step pending, a manager may merge the two.
            sim.do(Run())
            sim.do(Reserve({}))


@reaches("abandoned step")
@case(
    "AHEAD-1",
    "PAGE-3",
    needs=[Capability.RUN_AHEAD],
    shape=SHAPES,
    edge=EDGES,
    reason=["finished", "aborted"],
    pages=16,
)
def request_ends_with_its_next_step_reserved(sim: Sim, edge: int, reason: Reason) -> None:
    alice, bob = (sim.prefill(name, sim.tokens(edge - 1, blocks=2)) for name in ("alice", "bob"))
    for _ in range(2):
        sim.sample(alice, bob)
        sim.do(Reserve({alice.name: 1, bob.name: 1}))
    sim.do(Run())
    sim.release(reason, alice)
    sim.do(Run())
    sim.advance(bob)
    sim.serve("carol", alice.tokens + sim.tokens(1))


@reaches("revert", "hit")
@case(
    "REVERT-1",
    "KV-1",
    needs=[Capability.REVERT],
    shape=SHAPES,
    edge=EDGES,
    connector=ON_OFF,
    pages=24,
)
def reverted_step_leaves_no_trace(sim: Sim, edge: int) -> None:
    stem = sim.serve("earlier", sim.tokens(edge, blocks=2)).tokens
    alice = sim.admit("alice", stem + sim.tokens(blocks=4))
    with sim.blame("REVERT-1", "PAGE-4", "HYB-3", "REUSE-1", "CALL-2"):
        for _ in range(2):
            before = sim.in_use()
            sim.do(Revert({alice.name: 2 * sim.block}))
            grew = alice.first_step and sim.in_use() > before
            message = "alice keeps pages of a reverted step"
            sim.expect("REVERT-1", not grew, message, expected=before, found=sim.in_use())
            sim.visit("visitor", alice.tokens)
            sim.overwrite_idle_memory()
            sim.advance(alice, count=sim.block + 1)
    sim.advance(alice)
