"""Minimum snapshots, and where recurrent states are kept."""

from functools import partial

from kvconform.cases.registry import DELAYED_POLICIES, EDGES, ON_OFF, case, reaches
from kvconform.ops.steps import Reserve, Run
from kvconform.protocol import Capability
from kvconform.sim.premises import Premise
from kvconform.sim.presets import POLICIES
from kvconform.sim.sim import Sim

NEEDS = [Capability.REUSE, Capability.POLICIES]
POINTS = ["none", "aligned", "unaligned", "from-start", "from-end"]
state_case = partial(case, needs=NEEDS, shape="mamba-hybrid")


@reaches("hit past a window", "near miss")
@case(
    "SNAP-1",
    "HYB-2",
    needs=NEEDS,
    shape=["gemma", "short-window", "sinks"],
    block=[4, 32],
    edge=EDGES,
    policy="per_request",
    chunk="long",
)
def shorter_prefix_has_no_window(sim: Sim, edge: int) -> None:
    prompt = sim.serve("alice", sim.tokens(edge, blocks=8)).tokens
    half = sim.serve("half", prompt[: 4 * sim.block] + sim.tokens(1))
    if sim.meets(Premise.WINDOW, Premise.COMPUTED_ONCE, Premise.NO_CONNECTOR):
        sim.expect_hit("SNAP-1", half, 0, 2 * sim.block)
    sim.serve("repeat", prompt)
    sim.decode(sim.prefill("longer", prompt + sim.tokens(2)))


@reaches("probe")
@state_case(
    "SNAP-2", "KV-1", snapshots=POINTS, block=[4, 32], policy=POLICIES, partial=ON_OFF, pages=32
)
def hits_end_on_snapshot_points(sim: Sim) -> None:
    prompt = sim.serve("alice", sim.tokens(1, blocks=5)).tokens
    for length in (len(prompt), len(prompt) - 1, 3 * sim.block + 2, 2 * sim.block - 1, sim.block):
        sim.visit(f"visitor-{length}", prompt[:length] + sim.tokens(1))
    sim.decode(sim.prefill("bob", prompt[: 4 * sim.block] + sim.tokens(1)))


@reaches("hit on a state", "abort in prefill")
@state_case("SNAP-2", snapshots=["aligned", "unaligned"], block=[4, 32], chunk=["short", "long"])
@state_case(
    "SNAP-2", "AHEAD-1", needs=[*NEEDS, Capability.RUN_AHEAD], snapshots="unaligned", ahead=[True]
)
def snapshots_are_committed_in_mid_prefill(sim: Sim, ahead: bool = False) -> None:
    """A step that is reserved ahead must not change a state before its snapshot is taken."""
    alice = sim.admit("alice", sim.tokens(blocks=6))
    if ahead:
        interval = sim.config.setting("mamba_state_config.periodic_snapshot_interval")
        sim.do(Reserve({alice.name: interval}))
        sim.do(Reserve({alice.name: 1}))
        sim.do(Run())
        sim.do(Run())
    sim.advance(alice, count=3 * sim.block - 1 - alice.position)
    sim.serve("bob", alice.tokens[: alice.position] + sim.tokens(1))
    sim.advance(alice, count=2 * sim.block)
    sim.abort(alice)
    sim.serve("carol", alice.tokens)


@reaches("hit on a state")
@case(
    "KV-1",
    "KV-2",
    "SNAP-2",
    needs=NEEDS,
    shape=["state-only", "three-kinds"],
    edge=EDGES,
    policy=DELAYED_POLICIES,
)
@state_case("SNAP-2", "HYB-2", block=[16], edge=[3], forks=[4], policy="per_request")
def snapshot_survives_everyone_who_decodes_from_it(sim: Sim, edge: int, forks: int = 0) -> None:
    """A fork that follows bob a little further has to fall back on the snapshot all the same."""
    prompt = sim.tokens(edge, blocks=2)
    sim.decode(sim.prefill("alice", prompt), steps=2)
    for name in ("bob", "carol", "dave"):
        seq = sim.prefill(name, prompt + sim.tokens(blocks=1))
        sim.decode(seq)
        for further in range(forks if name == "bob" else 0):
            sim.visit(f"fork-{further}", seq.tokens[: len(prompt) + further] + sim.tokens(2))


@reaches("hit on a state")
@state_case("SNAP-3", snapshots="branch", block=[4, 32], edge=[0, 1], policy=DELAYED_POLICIES)
def third_prompt_hits_where_two_have_forked(sim: Sim, edge: int) -> None:
    stem = sim.tokens(edge, blocks=3)
    sim.serve("alice", stem + sim.tokens(blocks=2))
    bob, carol = (sim.serve(name, stem + sim.tokens(blocks=2)) for name in ("bob", "carol"))
    if sim.meets(Premise.STATE, Premise.COMPUTED_ONCE, Premise.NO_CONNECTOR):
        sim.expect_hit("SNAP-2", bob, 0)
        if sim.meets(Premise.NO_EVICTION):
            sim.expect_hit("SNAP-3", carol, 3 * sim.block, len(stem))


@reaches("warning")
@state_case("SNAP-4", policy="all_reusable")
def overriding_the_policy_gives_a_warning(sim: Sim) -> None:
    sim.serve("alice", sim.tokens(blocks=1))
    warned = any(notice.topic == "policy" for notice in sim.driver.notices)
    sim.expect("SNAP-4", warned, "all_reusable acts as per_request, with no warning")


@reaches("partial hit")
@case(
    "SNAP-5",
    needs=[*NEEDS, Capability.PREFILL_ONLY],
    shape=["llama", "gemma", "mamba-hybrid"],
    block=[4, 32],
    policy=DELAYED_POLICIES,
    partial=True,
)
def final_chunk_of_a_prefill_server_is_moved(sim: Sim) -> None:
    alice = sim.prefill("alice", sim.tokens(sim.block // 2, blocks=1), prefill_only=True)
    copies = sum(usage.cached for usage in sim.driver.usage())
    is_alone = sim.meets(Premise.NO_EVICTION, Premise.COMPUTED_ONCE) and not sim.config.has_tiers
    if is_alone and sim.meets(Premise.FULL_ATTENTION):
        sim.expect_equal("SNAP-5", "the count of cached pages that alice does not hold", copies, 0)
    sim.finish(alice)
    sim.decode(sim.prefill("bob", alice.tokens + sim.tokens(1)))
