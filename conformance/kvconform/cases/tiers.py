"""Host and disk tiers, suspension, priorities and resets."""

from functools import partial

from kvconform.cases.registry import EDGES, ON_OFF, REUSE, case, reaches
from kvconform.ops.requests import Reset, Suspend
from kvconform.protocol import Capability
from kvconform.sim.presets import POLICIES
from kvconform.sim.sim import Sim

SHAPES = ["llama", "gemma", "mamba-hybrid"]
LRU = {"eviction": "lru"}
_LOST_HITS = ("REUSE-3", "HYB-2", "SNAP-2", "POLICY-3", "PART-1")
tier_case = partial(case, needs=REUSE, pages=8)


@reaches("hit from a lower tier")
@tier_case(
    "TIER-1", "KV-1", host=[64], shape=SHAPES, block=[4, 32], policy=POLICIES[:2], edge=[0, 1]
)
@tier_case("TIER-1", "KV-1", disk=[64], shape=SHAPES, edge=[0, 1])
@tier_case("TIER-1", "KV-1", host=[3], disk=[64], shape=SHAPES, edge=[0, 1])
def evicted_prefix_comes_back_from_a_lower_tier(sim: Sim, edge: int) -> None:
    prompts = [sim.tokens(edge, blocks=4) for _ in range(3)]
    with sim.blame("TIER-1", *_LOST_HITS):
        for turn in range(2):
            for number, prompt in enumerate(prompts):
                seq = sim.prefill(f"r{number}-{turn}", prompt + sim.tokens(turn))
                sim.decode(seq)
                sim.finish(seq)


@reaches("hit from a lower tier")
@tier_case("KV-1", "KV-2", "PAGE-3", host=[2, 5], disk=[0, 3], partial=ON_OFF, pages=6)
def frames_change_hands_within_one_step(sim: Sim) -> None:
    """With every tier full, each page that comes up takes the place of one that goes down."""
    prompts = [sim.tokens(2, blocks=1) for _ in range(5)]
    for turn, pair in enumerate(["01", "23", "40", "12", "30", "21", "43", "04"]):
        seqs = [sim.admit(f"r{n}-{turn}", prompts[int(n)] + sim.tokens(1)) for n in pair]
        sim.advance(*seqs)
        sim.finish(*seqs)


@reaches("hit from a lower tier")
@tier_case("TIER-1", "KV-1", host=[64], pages=10)
def two_requests_bring_up_one_prefix(sim: Sim) -> None:
    prompt = sim.serve("alice", sim.tokens(2, blocks=3)).tokens
    sim.overwrite_idle_memory()
    with sim.blame("TIER-1", *_LOST_HITS):
        seqs = [sim.admit(name, prompt + sim.tokens(1)) for name in ("bob", "carol", "dave")]
        sim.abort(seqs.pop())
        sim.advance(*seqs)
    sim.decode(*seqs)


@reaches("hit from a lower tier")
@tier_case("TIER-1", "KV-1", host=[64], pages=10)
def prefix_is_recomputed_while_its_copy_lies_below(sim: Sim) -> None:
    prompt = sim.tokens(blocks=3)
    late = sim.admit("late", prompt)
    sim.serve("early", prompt)
    sim.overwrite_idle_memory()
    sim.advance(late)
    sim.decode(late)
    sim.finish(late)
    sim.overwrite_idle_memory()
    with sim.blame("TIER-1", *_LOST_HITS):
        sim.serve("again", prompt + sim.tokens(1))


@reaches("lower tier", "eviction")
@tier_case("TIER-3", needs=[*REUSE, Capability.PROBE], traits=LRU, host=[16], pages=4)
@tier_case("TIER-3", needs=[*REUSE, Capability.PROBE], traits=LRU, disk=[16], pages=4)
def full_tier_drops_only_its_oldest(sim: Sim) -> None:
    """A tier that has emptied itself soon fills again, so it is looked at after each prompt."""
    prompts = [sim.serve(f"r{number}", sim.tokens(blocks=2)).tokens for number in range(7)]
    for number in range(7, 16):
        prompts.append(sim.serve(f"r{number}", sim.tokens(blocks=2)).tokens)
        with sim.blame("TIER-3", *_LOST_HITS):
            kept, whole = [sim.probe(prompt) for prompt in prompts[-7:]], [2 * sim.block] * 7
        sim.expect_equal("TIER-3", "what is left of the last seven prompts", kept, whole)


@reaches("suspension", "eviction")
@tier_case(
    "TIER-4",
    "KV-1",
    needs=[Capability.SUSPEND],
    host=[32],
    shape=SHAPES,
    edge=EDGES,
    policy=POLICIES[:2],
)
@tier_case("TIER-4", "KV-1", needs=[Capability.SUSPEND], disk=[32], edge=[1])
@tier_case("CONN-3", needs=[Capability.SUSPEND], host=[32], edge=[1], connector=[True])
def suspended_request_makes_room_and_resumes(sim: Sim, edge: int) -> None:
    alice = sim.prefill("alice", sim.tokens(edge, blocks=3))
    for turn in range(2):
        sim.do(Suspend("alice"))
        bob = sim.try_prefill(f"bob-{turn}", sim.tokens(blocks=sim.pool_blocks))
        sim.expect("TIER-4", bob, "a suspended request keeps another from the device")
        sim.finish(bob)
        sim.decode(alice)


@reaches("suspension", "hit on a live request")
@tier_case(
    "KV-1",
    "KV-2",
    "PAGE-3",
    needs=[*REUSE, Capability.SUSPEND],
    host=[0, 2, 32],
    then=["resume", "abort"],
    pages=12,
)
@tier_case(
    "CONN-3",
    needs=[*REUSE, Capability.SUSPEND],
    host=[1, 2, 32],
    then=["resume"],
    connector=[True],
    pages=12,
)
def suspended_request_shares_its_prefix(sim: Sim, then: str) -> None:
    """With little or no room below, what cannot be moved must stay where it is."""
    stem = sim.tokens(1, blocks=2)
    alice, bob = (sim.prefill(name, stem + sim.tokens(blocks=1)) for name in ("alice", "bob"))
    sim.do(Suspend("alice"))
    sim.overwrite_idle_memory()
    sim.finish(bob)
    sim.do(Suspend("alice"))
    sim.overwrite_idle_memory()
    sim.decode(sim.prefill("carol", alice.tokens + sim.tokens(1)))
    if then == "resume":
        sim.decode(alice)
    else:
        sim.abort(alice)


@reaches("hit after eviction")
@tier_case(
    "TIER-5",
    needs=[*REUSE, Capability.PRIORITIES],
    traits=LRU,
    block=[4, 32],
    order=["012", "210", "102"],
    pages=12,
)
def low_priority_goes_first_whatever_its_age(sim: Sim, order: str) -> None:
    priorities = {rank: (10, 35, 90)[int(rank)] for rank in order}
    prompts = {
        r: sim.serve(f"r{r}", sim.tokens(blocks=3), priority=p).tokens
        for r, p in priorities.items()
    }
    sim.leave_room_for(5)
    kept = [sim.visit(f"visitor-{rank}", prompts[rank] + sim.tokens(1)) for rank in "12"]
    sim.expect_equal(
        "TIER-5", "what is left of priorities 35 and 90", kept, [2 * sim.block, 3 * sim.block]
    )


@reaches("reset", "hit")
@tier_case(
    "TIER-6",
    "PAGE-3",
    needs=[*REUSE, Capability.RESET],
    host=[0, 8],
    disk=[0, 32],
    shape=["llama", "mamba-hybrid"],
)
@tier_case(
    "TIER-6",
    needs=[*REUSE, Capability.RESET, Capability.CONVERSATIONS],
    policy=["per_conversation"],
    shape="gemma",
)
@tier_case("TIER-6", "EVENT-1", needs=[*REUSE, Capability.RESET, Capability.PROBE], events=[4096])
@tier_case("TIER-6", needs=[*REUSE, Capability.RESET], tails=[True], pages=48)
def reset_empties_every_tier(sim: Sim, tails: bool = False) -> None:
    """With `tails`, each prompt supersedes a partial block, which must not be left behind."""
    prompts = [sim.tokens(blocks=4) for _ in range(5)]
    for number, prompt in enumerate(prompts):
        if tails:
            sim.serve(f"shorter-{number}", prompt[:-2])
        sim.serve(f"before-{number}", prompt, conversation="chat")
    sim.do(Reset())
    cached = [usage.cached for usage in sim.driver.usage()]
    sim.expect_equal("TIER-6", "the count of cached pages by pool", cached, [0] * len(cached))
    with sim.blame("TIER-6", "POLICY-2", "SNAP-1", "SNAP-2", "HYB-1", "CONV-3"):
        for number, prompt in enumerate(prompts):
            sim.visit(f"after-{number}", prompt + sim.tokens(1))
    sim.serve("cached-again", prompts[0], conversation="chat")
    sim.serve("hits-again", prompts[0] + sim.tokens(1), conversation="chat")


@reaches("lower tier")
@case("CALL-3", host=[64], pages=4)
@case("CALL-3", disk=[64], pages=4)
def lower_tier_stays_within_its_quota(sim: Sim) -> None:
    """A manager may round up to a whole block."""
    sim.serve("alice", sim.tokens(1))
    layout = sim.driver.layout
    pages = sum(pool.pages for pool in layout.pools if pool.tier != "device")
    most = (64 + 1) * len(layout.groups)
    sim.expect(
        "CALL-3", pages <= most, "a tier is larger than its quota", expected=most, found=pages
    )
