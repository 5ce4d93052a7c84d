"""Statistics, which are checked after each step, and events, checked at each probe."""

from functools import partial

from kvconform.cases.registry import BLOCKS, EDGES, ON_OFF, case, reaches
from kvconform.cases.scopes import image
from kvconform.ops.steps import Revert
from kvconform.protocol import Capability, Scope
from kvconform.sim.presets import POLICIES
from kvconform.sim.sim import Sim

STATS = [Capability.REUSE, Capability.STATS]
EVENTS = [Capability.REUSE, Capability.PROBE]
event_case = partial(case, needs=EVENTS, events=65536)


@reaches("hit on a live request", "decode")
@case("STAT-1", needs=STATS, block=[1, 4, 32], edge=EDGES, partial=ON_OFF)
@case("STAT-1", "STAT-3", needs=STATS, shape=["gemma", "sinks", "three-kinds"], edge=EDGES)
def blocks_are_counted_as_they_are_used(sim: Sim, edge: int) -> None:
    prompt = sim.serve("alice", sim.tokens(edge, blocks=5)).tokens
    seqs = [sim.admit("bob", prompt + sim.tokens(blocks=1)), sim.admit("carol", prompt)]
    sim.advance(*seqs)
    sim.decode(*seqs, steps=2)


@reaches("no room", "hit")
@case("STAT-2", needs=STATS, shape=["llama", "mamba-hybrid"], pages=10)
def refused_and_withdrawn_requests_count_nothing(sim: Sim) -> None:
    prompt = sim.serve("alice", sim.tokens(blocks=2)).tokens + sim.tokens(blocks=3)
    sim.abort(sim.admit("withdrawn", prompt))
    holder = sim.filler(sim.pool_blocks - 3)
    for _ in range(2):
        sim.abort(sim.try_prefill("bob", prompt))
    sim.abort(holder)
    sim.serve("bob", prompt)


@reaches("revert", "hit")
@case(
    "STAT-2",
    "PAGE-4",
    needs=[*STATS, Capability.REVERT],
    shape=["llama", "three-kinds"],
    edge=EDGES,
)
def reverted_steps_count_nothing(sim: Sim, edge: int) -> None:
    prompt = sim.serve("alice", sim.tokens(edge, blocks=2)).tokens
    bob = sim.admit("bob", prompt + sim.tokens(-edge, blocks=2))
    for _ in range(2):
        sim.do(Revert({bob.name: sim.block}))
        sim.advance(bob, count=sim.block)
    sim.advance(bob)
    sim.sample(bob)
    sim.do(Revert({bob.name: 1}))
    sim.advance(bob)


def probe_all(sim: Sim) -> None:
    for seq in sim.driver.admitted:
        sim.probe(seq.tokens, scope=seq.scope, media=seq.media)
        sim.probe(seq.tokens[: 2 * sim.block], scope=seq.scope, media=seq.media)


@reaches("KV events", "eviction")
@event_case(
    "EVENT-1", "EVENT-2", "PROBE-2", block=BLOCKS, policy=POLICIES[:2], chunk="long", pages=12
)
@event_case(
    "EVENT-1",
    "EVENT-2",
    shape=["gemma", "window-only", "mamba-hybrid"],
    policy=POLICIES,
    chunk="long",
    pages=12,
)
def mirror_follows_stores_and_evictions(sim: Sim) -> None:
    prompt = sim.tokens(blocks=2)
    for number, blocks in enumerate((2, 2, 0, 5, 1)):
        prompt = prompt[: (4 - number) * sim.block] + sim.tokens(number % 2, blocks=blocks + 1)
        turn = sim.prefill(f"turn-{number}", prompt, conversation="chat")
        sim.decode(turn, steps=2)
        sim.finish(turn)
        probe_all(sim)


@reaches("KV events", "duplicates")
@event_case("EVENT-1", block=[1, 16], pages=12)
def mirror_follows_duplicates(sim: Sim) -> None:
    """Either request may hold the copy that the index keeps, so each leaves first once."""
    for order in (1, -1):
        prompt = sim.tokens(blocks=3)
        pair = [sim.admit(name, prompt) for name in ("alice", "bob")]
        sim.advance(*pair)
        for leaver in pair[::order]:
            sim.finish(leaver)
            probe_all(sim)
            sim.overwrite_idle_memory()
            probe_all(sim)


@reaches("KV events", "eviction")
@event_case(
    "EVENT-1",
    "EVENT-2",
    needs=[*EVENTS, Capability.LORA, Capability.SALT, Capability.MEDIA],
    block=[4, 16],
    pages=16,
)
def events_keep_scopes_and_media_apart(sim: Sim) -> None:
    prompt = sim.tokens(blocks=3)
    for number, scope in enumerate((Scope(), Scope(salt="a"), Scope(salt="b"), Scope(1), Scope(2))):
        sim.serve(f"scope-{number}", prompt, scope=scope)
    for name in ("cat", "dog"):
        sim.serve(name, prompt, media=[image(sim.block - 1, 3, name)])
    probe_all(sim)
