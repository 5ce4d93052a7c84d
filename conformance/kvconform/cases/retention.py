"""The settings with which an operator chooses what stays cached."""

from collections.abc import Sequence
from functools import partial

from kvconform.cases.conversations import SHAPES, look_at, take_turn, turn_case
from kvconform.cases.registry import EDGES, case, reaches
from kvconform.ops.clock import Wait
from kvconform.protocol import Capability, RetentionRange
from kvconform.sim.sim import Sim

_LEAST_OFFLOADED = 50
_SECONDS = 60
range_case = partial(
    case,
    needs=[Capability.REUSE, Capability.PRIORITIES, Capability.RETENTION_RANGES],
    traits={"eviction": "lru"},
    pages=12,
)


@reaches("record released")
@turn_case("RETAIN-1", drop_extended=True, shape=SHAPES, turns=[2, 3], edge=[0, 1])
def sub_agent_leaves_its_parents_turn_alone(sim: Sim, edge: int) -> None:
    parent = take_turn(sim, "parent", None, edge)
    turns = [take_turn(sim, "child-0", None, edge)]
    for number in range(1, 4):
        turns.append(take_turn(sim, f"child-{number}", turns[-1], edge))
    with sim.blame("RETAIN-1", "CONV-2", "CONV-3"):
        look_at(sim, parent, *turns)


@reaches("turn ends")
@turn_case("RETAIN-1", drop_extended=True, shape=SHAPES, turns=[2], then=["same", "edited", "new"])
def turns_that_extend_nothing_are_limited(sim: Sim, then: str) -> None:
    """A retry extends its first attempt. An edit keeps only some of that turn's tokens."""
    parent, child = take_turn(sim, "parent", None), take_turn(sim, "child", None)
    kept = {"same": len(child.tokens), "edited": len(child.tokens) - 1, "new": 0}[then]
    prompt = child.tokens[:kept] + sim.tokens(len(child.tokens) - kept)
    last = sim.serve("last", prompt, conversation="chat")
    with sim.blame("RETAIN-1", "CONV-2", "CONV-3"):
        look_at(sim, parent, child, last)


@reaches("hit")
@case(
    "RETAIN-2",
    "KV-1",
    needs=[Capability.REUSE],
    branches=True,
    shape=[*SHAPES, "two-windows"],
    policy=["per_request", "per_conversation"],
    edge=EDGES,
)
def third_prompt_resumes_at_the_fork_of_two(sim: Sim, edge: int) -> None:
    stem = sim.tokens(edge, blocks=6)
    for name in "alice", "bob":
        sim.serve(name, stem + sim.tokens(1, blocks=5))
    carol = sim.serve("carol", stem + sim.tokens(1, blocks=1))
    sim.expect_hit("RETAIN-2", carol, len(stem) // sim.block * sim.block, len(stem))


@reaches("eviction")
@case(
    "RETAIN-3",
    needs=[Capability.REUSE, Capability.PRIORITIES],
    least_offloaded=_LEAST_OFFLOADED,
    shape=["llama", "gemma"],
    priority=[_LEAST_OFFLOADED - 1, _LEAST_OFFLOADED],
    pages=8,
    host=64,
)
def only_pages_of_enough_priority_are_offloaded(sim: Sim, priority: int) -> None:
    prompt = sim.serve("alice", sim.tokens(blocks=3), priority=priority).tokens
    for number in range(sim.driver.room):
        sim.serve(f"favourite-{number}", sim.tokens(blocks=1), priority=100)
    with sim.blame("RETAIN-3", "REUSE-3", "HYB-2"):
        bob = sim.serve("bob", prompt + sim.tokens(1))
    sim.expect_hit("RETAIN-3", bob, len(prompt) if priority >= _LEAST_OFFLOADED else 0)


def _evict_all_but(sim: Sim, blocks: int) -> None:
    """The filler has the lowest priority, so that a later visit evicts only the filler's pages."""
    sim.abort(sim.take_all_but(blocks, priority=0))


def _blocks_left(sim: Sim, *prompts: Sequence[int]) -> list[int]:
    return [
        sim.visit(f"visitor-{number}", [*prompt, *sim.tokens(1)]) // sim.block
        for number, prompt in enumerate(prompts)
    ]


def _serve_with_priority(
    sim: Sim, name: str, prompt: list[int], priority: int, seconds: int
) -> None:
    sim.serve(name, prompt, retention=[RetentionRange(0, len(prompt), priority, seconds)])


@reaches("hit after eviction")
@range_case("RETAIN-4", block=[4, 32], edge=EDGES, rest=["unnamed", "low"])
def head_of_a_prompt_outlives_newer_prompts(sim: Sim, edge: int, rest: str) -> None:
    """The head ends on each side of a block boundary. One token past it takes the whole block."""
    prompt, head = sim.tokens(blocks=5), 2 * sim.block + edge
    ranges = [RetentionRange(0, head, 90)]
    if rest == "low":
        ranges.append(RetentionRange(head, len(prompt), 10))
    sim.serve("alice", prompt, retention=ranges)
    newer = sim.serve("bob", sim.tokens(blocks=4), priority=50).tokens
    _evict_all_but(sim, 5)
    kept = 3 if edge > 0 else 2
    left = _blocks_left(sim, prompt, newer)
    sim.expect_equal("RETAIN-4", "the blocks left of each prompt", left, [kept, 5 - kept])


@reaches("hit after eviction")
@range_case("RETAIN-4", priority=[10, 90], traits={"eviction": "lru", "reuses_generated": True})
def reply_has_a_priority_of_its_own(sim: Sim, priority: int) -> None:
    prompt = sim.tokens(blocks=2)
    ranges = [RetentionRange(0, len(prompt), 90), RetentionRange(len(prompt), None, priority)]
    older = sim.serve("bob", sim.tokens(blocks=2)).tokens
    alice = sim.prefill("alice", prompt, retention=ranges)
    sim.decode(alice, steps=2 * sim.block)
    sim.finish(alice)
    newer = sim.serve("carol", sim.tokens(blocks=2)).tokens
    _evict_all_but(sim, 4)
    expected = [4, 0, 0] if priority == 90 else [2, 0, 2]
    left = _blocks_left(sim, alice.tokens, older, newer)
    sim.expect_equal("RETAIN-4", "the blocks left of each request", left, expected)


@reaches("hit after eviction")
@range_case(
    "RETAIN-5", priority=[10, 90], waited=[_SECONDS - 1, _SECONDS + 1], held=[0, 2 * _SECONDS]
)
def priority_runs_out(sim: Sim, priority: int, waited: int, held: int) -> None:
    """An expired priority becomes 35. The rivals have 20 and 50, so no tie has to be broken."""
    rivals = [sim.serve(f"r{p}", sim.tokens(blocks=3), priority=p).tokens for p in (20, 50)]
    prompt = sim.tokens(blocks=3)
    ranges = [RetentionRange(0, len(prompt), priority, _SECONDS)]
    alice = sim.prefill("alice", prompt, retention=ranges)
    if held:
        sim.do(Wait(held))
    sim.finish(alice)
    sim.do(Wait(waited))
    _evict_all_but(sim, 5)
    expected = {10: [0, 2, 3], 90: [3, 0, 2]}[priority] if waited < _SECONDS else [2, 0, 3]
    with sim.blame("RETAIN-5", "REUSE-3", "REUSE-7"):
        left = _blocks_left(sim, prompt, *rivals)
    what = f"the blocks left of priority {priority} for {_SECONDS} s, of 20 and of 50"
    sim.expect_equal("RETAIN-5", what, left, expected)


@reaches("hit")
@range_case("RETAIN-5", traits={}, priority=[10, 90])
def page_stays_cached_when_its_priority_runs_out(sim: Sim, priority: int) -> None:
    prompt = sim.tokens(blocks=3)
    _serve_with_priority(sim, "alice", prompt, priority, _SECONDS)
    sim.do(Wait(_SECONDS + 1))
    with sim.blame("RETAIN-5", "REUSE-3"):
        sim.serve("bob", prompt + sim.tokens(1))


@reaches("hit after eviction")
@range_case("RETAIN-6", again=["plain", "renewing"])
def hit_keeps_or_renews_a_priority(sim: Sim, again: str) -> None:
    rival = sim.serve("rival", sim.tokens(blocks=3), priority=50).tokens
    prompt = sim.tokens(blocks=3)
    _serve_with_priority(sim, "alice", prompt, 90, _SECONDS)
    sim.do(Wait(_SECONDS - 2))
    ranges = [RetentionRange(0, len(prompt), 90, _SECONDS)] if again == "renewing" else []
    sim.serve("bob", prompt + sim.tokens(1), retention=ranges)
    sim.do(Wait(_SECONDS - 1 if ranges else 1))
    _evict_all_but(sim, 4)
    left = _blocks_left(sim, prompt, rival)
    sim.expect_equal("RETAIN-6", "the blocks left of priorities 90 and 50", left, [3, 1])


@reaches("hit after eviction")
@range_case("RETAIN-6", priority=[10, 90])
def page_forgets_the_duration_of_its_last_block(sim: Sim, priority: int) -> None:
    is_high = priority > 35
    _serve_with_priority(sim, "alice", sim.tokens(blocks=sim.pool_blocks), 90, _SECONDS)
    prompt = sim.serve("bob", sim.tokens(blocks=sim.pool_blocks), priority=priority).tokens
    rival = sim.serve("rival", sim.tokens(blocks=3), priority=50 if is_high else 20).tokens
    sim.do(Wait(_SECONDS + 1))
    _evict_all_but(sim, 4)
    left = _blocks_left(sim, prompt[: 4 * sim.block], rival)
    what = f"the blocks left of priority {priority} and of its rival"
    sim.expect_equal("RETAIN-6", what, left, [4, 0] if is_high else [1, 3])
