"""Synchronous loads, and the growth of tables with a connector attached."""

from kvconform.cases.registry import BLOCKS, EDGES, ON_OFF, case, reaches
from kvconform.cases.separation import variants
from kvconform.driver.rules import blocks_for
from kvconform.driver.state import Seq
from kvconform.protocol import Capability
from kvconform.sim.presets import POLICIES
from kvconform.sim.sim import Sim

MIXED = ["gemma", "sinks", "mamba-hybrid", "deepseek-v4"]


def _decode_trace(sim: Sim, seq: Seq, steps: int) -> list[tuple[int, int]]:
    """After prefill and after each token: the request's blocks, and the pages in use."""
    trace = [(len(set(sim.driver.pages(seq))), sim.in_use())]
    for _ in range(steps):
        sim.decode(seq)
        trace.append((len(set(sim.driver.pages(seq))), sim.in_use()))
    return trace


@reaches("decode into a new block")
@case("CONN-1", "CONN-3", "CONN-4", block=BLOCKS, matched=[0, 1], policy=POLICIES, connector=True)
def table_grows_in_decode_as_without_a_connector(sim: Sim, matched: int) -> None:
    prompt, steps = sim.tokens(max(2, 2 * sim.block - 2)), min(sim.block, 16) * 2 + 2
    alice = sim.prefill("alice", prompt, external=matched * sim.block)
    sim.expect_hit("CONN-2", alice, min(matched * sim.block, len(prompt) - 1))
    trace = _decode_trace(sim, alice, steps)
    needed = [blocks_for(len(prompt) + step, sim.block) for step in range(steps + 1)]
    sim.expect_equal("CONN-1", "alice's block count by step", [n for n, _ in trace], needed)
    with sim.sibling(connector=False) as plain:
        baseline = _decode_trace(plain, plain.prefill("alice", prompt), steps)
    sim.expect_equal("CONN-1", "(blocks, pages in use) by step", trace, baseline)


@reaches("load", "hit")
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
    bob = sim.prefill("bob", stem + sim.tokens(2, blocks=4), external=4 * sim.block)
    sim.decode(bob, steps=2)
    sim.finish(bob)
    sim.serve("carol", bob.tokens)


@reaches("load", "hit")
@case(
    "CONN-2",
    "CONN-3",
    "KV-1",
    needs=[Capability.REUSE],
    shape=MIXED,
    local=[0, 2],
    policy=POLICIES[:2],
    connector=True,
)
def external_tokens_fill_every_group(sim: Sim, local: int) -> None:
    prompt = sim.tokens(2, blocks=8)
    if local:
        sim.serve("alice", prompt[: local * sim.block])
    sim.decode(sim.prefill("bob", prompt, external=6 * sim.block), steps=3)
    sim.serve("carol", prompt[: 5 * sim.block] + sim.tokens(1))


@reaches("load", "no room")
@case(
    "CONN-2",
    "PAGE-2",
    shape=["llama", "gemma", "mamba-hybrid", "state-only"],
    offered=[2, 3],
    connector=True,
    pages=10,
)
def load_waits_for_room(sim: Sim, offered: int) -> None:
    """Room comes a little at a time, so the load is tried where it only just fits."""
    holders = sim.crowd()
    prompt, external = sim.tokens(2, blocks=offered), offered * sim.block
    while not (alice := sim.try_prefill("alice", prompt, external=external)) and holders:
        sim.abort(holders.pop())
    sim.abort(*holders)
    sim.decode(alice or sim.prefill("alice", prompt, external=external))


@reaches("preemption", "eviction")
@case(
    "CONN-3",
    "KV-1",
    block=[4, 32],
    shape=["llama", "gemma"],
    offered=[0, 3],
    connector=True,
    pages=12,
)
def picture_survives_preemption(sim: Sim, offered: int) -> None:
    """The connector's copy of each block table must stay right across preemptions.

    The pool is too small for both requests, so a manager that preempts by itself does so.
    """
    seqs = [sim.prefill(name, sim.tokens(-1, blocks=4)) for name in ("alice", "bob")]
    sim.decode(*seqs)
    holders = sim.crowd()
    sim.sample(*seqs)
    sim.try_advance(*seqs)
    sim.abort(*holders)
    sim.advance(*seqs)
    sim.preempt(seqs[0])
    sim.overwrite_idle_memory()
    sim.decode(sim.resume(seqs[0], external=offered * sim.block), seqs[1], steps=2)


@reaches("load")
@case("CONN-5", needs=[Capability.LORA], field=["lora"], connector=True)
@case("CONN-5", needs=[Capability.SALT], field=["salt"], connector=True)
@case("CONN-5", needs=[Capability.MEDIA], field=["media"], connector=True)
def connector_is_told_what_separates_caches(sim: Sim, field: str) -> None:
    prompt = sim.tokens(1, blocks=3)
    for number, details in enumerate(variants(sim, field)):
        sim.serve(f"r{number}", prompt, external=sim.block * (number % 2), **details)


@reaches("preemption", "hit")
@case("CONN-2", "CONN-3", needs=[Capability.REUSE], partial=ON_OFF, offered=[0, 4], connector=True)
def preempted_request_is_asked_about_with_its_new_hit(sim: Sim, offered: int) -> None:
    """Alice is preempted inside a block, so that her new hit may end there."""
    alice = sim.prefill("alice", sim.tokens(2, blocks=2))
    sim.decode(alice, steps=2 * sim.block + 1)
    sim.preempt(alice)
    sim.decode(sim.resume(alice, external=offered * sim.block), steps=2)
