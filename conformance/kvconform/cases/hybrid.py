"""Windows, sinks, recurrent state and compressed caches, in every mix."""

from kvconform.cases.registry import EDGES, ON_OFF, REUSE, case, reaches
from kvconform.protocol import Capability
from kvconform.sim.presets import POLICIES, SHAPES
from kvconform.sim.sim import Sim

MODELS = ["llama", "gemma", "mamba-hybrid", "deepseek-v4"]
MIXES = [shape for shape in SHAPES if shape not in ("llama", "window-of-one")]
_LIKE_TENSORRT_LLM = [Capability.POLICIES]
"""What the cases with a window of 1 need, as only TensorRT-LLM's tests have such a window."""
WINDOWS_ONLY = ["window-only", "two-windows", "sinks"]


@reaches("decode into a new block")
@case("KV-1", "HYB-3", shape=MIXES, block=[1, 4, 16], chunk=["short", "whole"], pages=24)
@case("KV-1", "HYB-3", shape=MIXES, reuse=[False], chunk="short", pages=24)
@case(
    "KV-1",
    "HYB-3",
    needs=_LIKE_TENSORRT_LLM,
    shape=["window-of-one"],
    policy=POLICIES[:2],
    pages=24,
)
def windows_and_states_slide_through_prefill_and_decode(sim: Sim) -> None:
    alice = sim.admit("alice", sim.tokens(-1, blocks=5))
    bob = sim.admit("bob", sim.tokens(1))
    sim.advance(alice, bob)
    sim.decode(alice, bob, steps=min(3 * sim.block, sim.block + 2) + 1)


@reaches("decode into a new block")
@case("HYB-3", shape=["state-only"], policy=POLICIES[:2], chunk="block", pages=8)
@case(
    "HYB-3",
    traits={"sheds_windows": True},
    shape=WINDOWS_ONLY,
    policy=POLICIES[:2],
    chunk="block",
    pages=8,
)
def memory_stays_flat_in_a_long_request(sim: Sim) -> None:
    alice = sim.prefill("alice", sim.tokens(blocks=2))
    for _ in range(3 * sim.pool_blocks * sim.block):
        sim.decode(alice)


@reaches("hit", "near miss")
@case(
    "HYB-1",
    "HYB-2",
    "KV-1",
    needs=REUSE,
    shape=MODELS,
    block=[4, 128],
    policy=POLICIES,
    partial=ON_OFF,
)
@case(
    "HYB-1",
    "HYB-2",
    "KV-1",
    needs=REUSE,
    shape=MIXES,
    block=[16],
    policy=POLICIES[:2],
    chunk="long",
)
def chat_with_repeats_and_forks(sim: Sim) -> None:
    prompt = sim.tokens(2, blocks=4)
    first = sim.prefill("first", prompt, conversation="chat")
    sim.decode(first, steps=2)
    sim.finish(first)
    sim.serve("repeat", prompt)
    sim.serve("fork", prompt[: 3 * sim.block + 1] + sim.tokens(2))
    second = sim.prefill("second", first.tokens + sim.tokens(blocks=1), conversation="chat")
    sim.decode(second, sim.prefill("sibling", prompt + sim.tokens(2)))


@reaches("hit")
@case("HYB-2", needs=REUSE, shape=["gemma", "mamba-hybrid", "three-kinds"])
def prompt_that_forked_early_is_repeated(sim: Sim) -> None:
    prompt = sim.tokens(2, blocks=8)
    sim.serve("first", prompt)
    fork = prompt[: 3 * sim.block + 1] + sim.tokens(blocks=4)
    sim.prefill("fork", fork)
    sim.serve("repeat", fork)


@reaches("hit", "near miss")
@case("HYB-2", "KV-2", needs=REUSE, shape=["mamba-hybrid", "gemma"], ended=ON_OFF, aborts=ON_OFF)
def fork_computes_shared_blocks_again(sim: Sim, ended: bool, aborts: bool) -> None:
    """A fork that finds no state or window computes blocks whose attention is cached. Wherever it
    stops, the first prompt is still there to be hit."""
    prompt = sim.tokens(2, blocks=4)
    first = sim.prefill("first", prompt)
    if ended:
        sim.finish(first)
    fork = sim.admit("fork", prompt[: 3 * sim.block] + sim.tokens(2))
    sim.advance(fork, count=sim.block)
    if aborts:
        sim.abort(fork)
    sim.serve("repeat", prompt)
    if not ended:
        sim.decode(first, steps=sim.block)


@reaches("partial hit")
@case("HYB-1", "HYB-2", needs=REUSE, shape=MIXES, edge=EDGES, policy=POLICIES[:2])
@case("HYB-2", needs=[*REUSE, *_LIKE_TENSORRT_LLM], shape=["window-of-one"], edge=EDGES)
@case("KV-1", needs=REUSE, shape=MODELS[:3], edge=[1, 2], chunk=["short", "long"])
@case("KV-1", needs=REUSE, shape=MODELS[:3], edge=[1], chunk=["short", "long"], max_drafts=[3])
def hit_at_every_length(sim: Sim, edge: int) -> None:
    alice = sim.admit("alice", sim.tokens(edge, blocks=4))
    sim.advance(alice, count=2 * sim.block)
    sim.advance(alice)
    sim.finish(alice)
    lengths = range(1, alice.prompt_length + 1)
    if Capability.PROBE in sim.driver.capabilities:
        for length in lengths:
            sim.probe(alice.tokens[:length])
    for length in lengths[:: -sim.block - 1]:
        sim.serve(f"fork-at-{length}", alice.tokens[:length] + sim.tokens(1))


@reaches("hit after eviction")
@case(
    "HYB-1", "KV-1", "PAGE-3", needs=REUSE, shape=MIXES, policy=POLICIES[:2], taken=[4, 8], pages=14
)
def groups_lose_different_pages_to_eviction(sim: Sim, taken: int) -> None:
    """A long request churns the pools of window groups, and a short one those of all groups."""
    prompt = sim.tokens(1, blocks=6)
    sim.chunk = sim.block
    sim.serve("alice", prompt)
    sim.serve("churn", sim.tokens(blocks=taken + 2))
    for blocks in (7, 4, 2):
        sim.serve(f"fork-{blocks}", prompt[: blocks * sim.block] + sim.tokens(1))


@reaches("hit on a live request", "decode")
@case("KV-1", "KV-2", needs=REUSE, shape=MIXES, edge=[0, 1], policy=POLICIES[:2])
def sharers_decode_past_a_common_window_or_state(sim: Sim, edge: int) -> None:
    """What one sharer drops from its window or adds to its state, the others still need."""
    prompt = sim.tokens(edge, blocks=3)
    alice = sim.prefill("alice", prompt)
    bob, carol = (sim.prefill(name, prompt + sim.tokens(1)) for name in ("bob", "carol"))
    sim.decode(alice, bob, steps=sim.block + 2)
    sim.overwrite_idle_memory()
    sim.decode(carol)


@reaches("duplicates", "hit")
@case(
    "KV-1",
    "HYB-1",
    needs=REUSE,
    shape=["gemma", "mamba-hybrid", "three-kinds"],
    chunk=["short", "block", "whole"],
    policy=POLICIES[:2],
)
def twins_start_in_one_batch(sim: Sim) -> None:
    """Bob must not resume from a state that alice computes only in the same step."""
    stem = sim.tokens(blocks=4)
    pair = [sim.admit("alice", stem), sim.admit("bob", stem + sim.tokens(2))]
    sim.advance(*pair)
    sim.decode(*pair)
    sim.serve("carol", stem + sim.tokens(2))


@reaches("duplicates", "hit")
@case(
    "KV-2",
    "HYB-1",
    needs=REUSE,
    shape=["gemma", "three-kinds"],
    first=["long", "short"],
    policy=POLICIES[:2],
)
def nested_prompts_end_in_one_step(sim: Sim, first: str) -> None:
    """The short prompt's window lies in blocks that the long prompt's window has left."""
    prompt = sim.tokens(1, blocks=7)
    prompts = {"long": prompt, "short": prompt[: 3 * sim.block + 1]}
    order = sorted(prompts, key=lambda name: name != first)
    pair = [sim.admit(name, prompts[name]) for name in order]
    sim.advance(*pair)
    for name in order:
        sim.serve(f"after-{name}", prompts[name] + sim.tokens(1))
    sim.overwrite_idle_memory()
    sim.decode(*pair, steps=2)


@reaches("abort", "preemption")
@case("KV-1", "PAGE-3", shape=MIXES, policy=POLICIES[:2], chunk="long", pages=32)
def abort_and_preempt_with_mixed_layers(sim: Sim) -> None:
    prompt = sim.tokens(1, blocks=5)
    alice = sim.admit("alice", prompt)
    sim.advance(alice, count=3 * sim.block + 1)
    alice = sim.resume(sim.preempt(alice))
    sim.decode(alice, steps=3)
    bob = sim.admit("bob", prompt + sim.tokens(1))
    sim.abort(bob)
    sim.decode(sim.resume(sim.preempt(alice)))


@reaches("no room", "decode")
@case("KV-2", "PAGE-2", "PAGE-3", shape=MIXES, policy=POLICIES[:2], pages=10)
def refusal_by_any_one_group(sim: Sim) -> None:
    """A request takes pages in several groups, and gives them all back if one has no room."""
    prompt = sim.serve("seed", sim.tokens(blocks=2)).tokens
    alice = sim.prefill("alice", sim.tokens(-1, blocks=2))
    fillers = sim.crowd()
    for _ in range(2):
        sim.abort(sim.try_prefill("bob", prompt + sim.tokens(blocks=2)))
    sim.abort(*fillers)
    sim.decode(alice, steps=2)
