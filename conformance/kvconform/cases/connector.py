"""Synchronous connectors, and parity with a run that has none."""

from dataclasses import replace

from kvconform.cases.registry import BLOCKS, EDGES, ON_OFF, POLICIES, case
from kvconform.engine.rules import blocks_for
from kvconform.engine.sequence import Seq
from kvconform.engine.sim import Sim
from kvconform.protocol import Capability


def _decode_trace(sim: Sim, seq: Seq, steps: int) -> list[tuple[int, int]]:
    """After prefill and after each token: the request's blocks, and the pages in use."""
    trace = [(len(set(sim.pages(seq))), sim.in_use())]
    for _ in range(steps):
        sim.decode(seq)
        trace.append((len(set(sim.pages(seq))), sim.in_use()))
    return trace


@case("CONN-1", "CONN-3", "CONN-4", block=BLOCKS, matched=[0, 1], policy=POLICIES, connector=True)
def table_grows_in_decode_as_without_a_connector(sim: Sim, matched: int) -> None:
    prompt, steps = sim.tokens(max(2, 2 * sim.block - 2)), min(sim.block, 16) * 2 + 2
    sim.connector.offers["alice"] = matched * sim.block
    alice = sim.prefill("alice", prompt)
    sim.expect_hit("CONN-2", alice, matched * sim.block)
    trace = _decode_trace(sim, alice, steps)
    needed = [blocks_for(len(prompt) + step, sim.block) for step in range(steps + 1)]
    sim.expect_equal("CONN-1", "alice's block count by step", [n for n, _ in trace], needed)
    with Sim(sim.subject, replace(sim.config, connector=False)) as plain:
        baseline = _decode_trace(plain, plain.prefill("alice", prompt), steps)
    sim.expect_equal("CONN-1", "(blocks, pages in use) by step", trace, baseline)


@case(
    "CONN-2",
    "CONN-3",
    "KV-1",
    needs=[Capability.REUSE],
    block=BLOCKS,
    edge=EDGES,
    chunk=["long", "whole"],
    partial=ON_OFF,
    connector=True,
)
def external_tokens_follow_the_local_hit(sim: Sim, edge: int) -> None:
    stem = sim.serve("alice", sim.tokens(edge, blocks=2)).tokens
    sim.connector.offers["bob"] = 4 * sim.block
    bob = sim.prefill("bob", stem + sim.tokens(2, blocks=4))
    sim.decode(bob, steps=2)
    sim.finish(bob)
    sim.serve("carol", bob.tokens)
