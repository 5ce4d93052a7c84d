"""The settings with which an operator chooses what stays cached."""

from kvconform.cases.conversations import SHAPES, look_at, take_turn, turn_case
from kvconform.cases.registry import EDGES, case, reaches
from kvconform.protocol import Capability
from kvconform.sim.sim import Sim

_LEAST = 50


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
    least_offloaded=_LEAST,
    shape=["llama", "gemma"],
    priority=[_LEAST - 1, _LEAST],
    pages=8,
    host=64,
)
def only_pages_of_enough_priority_are_offloaded(sim: Sim, priority: int) -> None:
    prompt = sim.serve("alice", sim.tokens(blocks=3), priority=priority).tokens
    for number in range(sim.driver.room):
        sim.serve(f"favourite-{number}", sim.tokens(blocks=1), priority=100)
    with sim.blame("RETAIN-3", "REUSE-3", "HYB-2"):
        bob = sim.serve("bob", prompt + sim.tokens(1))
    sim.expect_hit("RETAIN-3", bob, len(prompt) if priority >= _LEAST else 0)
