"""Requests that go on while memory runs out around them."""

from kvconform.cases.registry import EDGES, ON_OFF, REUSE, case, reaches
from kvconform.driver.rules import blocks_for
from kvconform.ops.steps import Append, Step
from kvconform.ops.transfers import Transfer
from kvconform.protocol import Capability
from kvconform.sim.presets import POLICIES
from kvconform.sim.sim import Sim

LONE_KINDS = ["llama", "window-only", "state-only"]


@reaches("no room", "decode into a new block")
@case("CALL-1", "KV-1", "PAGE-2", block=[1, 4, 16], count=[2, 3], shared=ON_OFF, pages=12)
@case("CALL-1", "KV-1", shape=["gemma", "mamba-hybrid"], count=[2], shared=ON_OFF, pages=12)
@case("CALL-1", "CONN-3", count=[3], shared=ON_OFF, connector=[True], pages=12)
def every_victim_runs_to_its_end(sim: Sim, count: int, shared: bool) -> None:
    """The requests outgrow the pool together, so a manager that preempts by itself does so."""
    blocks = max(2, sim.driver.room // count - sim.spare_pages)
    shared_blocks = 1 if shared else 0
    stem, own_blocks = sim.tokens(blocks=shared_blocks), blocks - shared_blocks
    seqs = [sim.prefill(f"r{n}", stem + sim.tokens(blocks=own_blocks)) for n in range(count)]
    for _ in range(2 * sim.block + 1):
        if not (running := [seq for seq in seqs if not seq.remaining]):
            break
        sim.sample(*running)
        sim.try_advance(*running)
    for seq in seqs:
        if sim.try_advance(seq):
            sim.sample(seq)
            sim.try_advance(seq)
        sim.release("aborted" if seq.remaining else "finished", seq)


@reaches("no room", "decode into a new block")
@case("KV-1", "KV-2", edge=EDGES, pages=[4, 5, 6])
def twins_decode_alike_until_the_pool_is_full(sim: Sim, edge: int) -> None:
    """The twins' replies are equal, so a manager may merge their pages. A twin that is preempted is
    asked for again in the next step."""
    prompt, tokens = sim.tokens(edge, blocks=1), sim.tokens(blocks=sim.driver.room + 2)
    twins = [sim.prefill(name, prompt) for name in ("alice", "bob")]
    for _ in range(len(tokens) - len(prompt)):
        if sampled := {seq.name: tokens[len(seq.tokens)] for seq in twins if not seq.remaining}:
            sim.do(Append(sampled))
        sim.do(Step({seq.name: seq.remaining for seq in twins}))


@reaches("eviction", "chunked prefill")
@case("CALL-1", "KV-1", shape=LONE_KINDS, policy=POLICIES[:2], pages=8)
@case("CALL-1", "KV-1", shape=["mamba-hybrid", "three-kinds"], uneven=ON_OFF, pages=12)
def pool_turns_over_between_the_steps_of_a_request(sim: Sim) -> None:
    """Pages that alice has committed or hit, but does not hold, are evicted between her steps."""
    prompt = sim.tokens(blocks=6)
    sim.serve("earlier", prompt[: 2 * sim.block])
    alice = sim.admit("alice", prompt)
    sim.advance(alice, count=4 * sim.block - alice.reserved)
    for _ in range(3):
        sim.finish(*sim.crowd())
        sim.overwrite_idle_memory()
        if not alice.remaining:
            sim.sample(alice)
        sim.advance(alice, count=sim.block)
    sim.finish(alice)
    sim.serve("bob", prompt + sim.tokens(1))


@reaches("window slides", "chunked prefill")
@case("HYB-3", traits={"sheds_windows": True}, shape="window-only", reuse=ON_OFF, pages=8)
def prompt_longer_than_the_pool_slides_through(sim: Sim) -> None:
    """A manager may refuse such a prompt. Once it has begun, it must free the pages that have left
    the window."""
    chunk = (sim.pool_blocks - 3) * sim.block
    alice = sim.try_admit("alice", sim.tokens(3 * chunk))
    if alice and sim.try_advance(alice, count=chunk):
        sim.chunk = chunk
        sim.expect("HYB-3", sim.try_advance(alice), "alice waits for pages that she holds herself")


@reaches("hit after eviction")
@case(
    "REUSE-3",
    "PART-1",
    "SNAP-2",
    needs=REUSE,
    shape=["llama", "gemma", "mamba-hybrid"],
    edge=EDGES,
    policy=POLICIES[:2],
    pages=16,
)
def full_pool_serves_what_it_has_not_evicted(sim: Sim, edge: int) -> None:
    prompts = [sim.tokens(edge, blocks=2) for _ in range(12)]
    for number, prompt in enumerate(prompts):
        sim.serve(f"r{number}", prompt)
        sim.serve(f"again-{number}", prompts[max(0, number - number % 3)] + sim.tokens(1))


@reaches("save", "duplicates")
@case("CONN-7", "PAGE-3", "KV-2", needs=REUSE, saver=[0, 1], first=[0, 1], connector=True, pages=12)
def save_of_a_prompt_that_was_computed_twice(sim: Sim, saver: int, first: int) -> None:
    prompt = sim.tokens(1, blocks=2)
    pair = [sim.admit(name, prompt) for name in ("alice", "bob")]
    sim.advance(*pair)
    for index in (first, 1 - first):
        sim.release("finished", pair[index], save=index == saver)
    sim.do(Transfer(pair[saver].name, "save-ends"))
    sim.idle()
    sim.abort(*sim.crowd())


@reaches("save", "window slides")
@case(
    "CONN-7", shape=["gemma", "window-only", "sinks"], policy=POLICIES[:2], connector=True, pages=12
)
def save_of_a_request_that_has_left_its_window_behind(sim: Sim) -> None:
    alice = sim.prefill("alice", sim.tokens(1, blocks=3))
    sim.decode(alice, steps=2 * sim.block)
    sim.overwrite_idle_memory()
    sim.release("finished", alice, save=True)
    sim.overwrite_idle_memory()


@reaches("hit from a lower tier", "eviction")
@case("TIER-3", "KV-1", needs=REUSE, host=[4, 7], disk=[0, 3], edge=[0, 1], pages=4)
def full_tiers_serve_what_they_have_not_dropped(sim: Sim, edge: int) -> None:
    """Each hit on the oldest prompt empties a place below, which the next victim can have."""
    prompts = [sim.tokens(edge, blocks=1) for _ in range(12)]
    for number, prompt in enumerate(prompts):
        sim.serve(f"r{number}", prompt)
        for back in (number % 3 + 3, 5, 6):
            if number >= back and Capability.PROBE in sim.driver.capabilities:
                sim.probe(prompts[number - back])
        if number % 2 and number > 3:
            sim.serve(f"again-{number}", prompts[number - 3 - number // 8] + sim.tokens(1))
    for number, prompt in enumerate(prompts):
        sim.visit(f"visitor-{number}", prompt + sim.tokens(1))


@reaches("hit after eviction", "hit on a live request")
@case(
    "KV-1",
    "PAGE-4",
    needs=REUSE,
    shape=["llama", "gemma", "mamba-hybrid", "three-kinds"],
    snapshots="aligned",
    order=["deeper", "shallower"],
    uneven=True,
    pages=24,
)
def live_sharers_at_every_depth_in_a_full_pool(sim: Sim, order: str) -> None:
    """Each sharer holds window pages that the deeper sharers have passed."""
    stem = sim.tokens(blocks=6)
    for depth in (2, 4, 6)[:: 1 if order == "deeper" else -1]:
        for _ in range(sim.config.setting("max_tokens") // sim.block // 2):
            sim.finish(sim.filler(2))
        sim.finish(sim.try_prefill("seed", stem))
        sim.try_prefill(f"at-{depth}", stem[: depth * sim.block] + sim.tokens(1))
    sim.decode(*sim.live.values())


@reaches("partial hit", "no room")
@case(
    "CALL-1",
    "STAT-1",
    needs=[Capability.REUSE, Capability.PARTIAL_REUSE],
    source=["extended", "evicted"],
    runs=ON_OFF,
    pages=4,
)
def source_of_a_partial_hit_leaves_while_it_waits(sim: Sim, source: str, runs: bool) -> None:
    tail = sim.serve("alice", sim.tokens(-1, blocks=1)).tokens
    hog = sim.filler(sim.pool_blocks - 1)
    bob = sim.try_admit("bob", tail + sim.tokens(blocks=1))
    sim.do(Step({"bob": 2 * sim.block}))
    sim.finish(hog)
    sim.finish(sim.try_prefill("carol", tail + sim.tokens(1)))
    if source == "evicted":
        sim.overwrite_idle_memory()
    if bob and runs:
        sim.advance(bob)
    sim.abort(bob)


@reaches("no room")
@case("PAGE-6", "PAGE-2", block=[1, 4], pages=8)
def one_missing_page_costs_one_victim(sim: Sim) -> None:
    """Three requests fill the pool. The two short ones could go on, and the long one could not."""
    room = sim.driver.room - 3 * sim.spare_pages
    short = [sim.prefill(name, sim.tokens(-1, blocks=2)) for name in ("bob", "carol")]
    held = sum(blocks_for(len(seq.tokens), sim.block) for seq in short)
    alice = sim.prefill("alice", sim.tokens(blocks=max(1, room - held)))
    sim.sample(alice, *short)
    sim.do(Step({seq.name: seq.remaining for seq in (alice, *short)}))
