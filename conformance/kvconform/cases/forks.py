"""Parallel samples and beams."""

from kvconform.cases.registry import EDGES, case, reaches
from kvconform.driver.state import Seq
from kvconform.ops.serving import Fork
from kvconform.protocol import Capability
from kvconform.sim.presets import POLICIES
from kvconform.sim.sim import Sim

FORK = [Capability.FORK]
SHAPES = ["llama", "gemma", "mamba-hybrid", "sinks", "deepseek-v4"]
_WRONG = "KV-1", "KV-2", "PAGE-1"


def fork(sim: Sim, parent: Seq, name: str) -> Seq:
    """Fork the parent. If the manager refuses, prefill the child as a request of its own."""
    sim.do(Fork(parent.name, name))
    return sim.live.get(name) or sim.prefill(name, parent.tokens)


@reaches("fork")
@case("FORK-1", needs=FORK, shape=SHAPES, edge=EDGES, policy=POLICIES[:2], pages=16)
def forks_go_their_own_ways(sim: Sim, edge: int) -> None:
    """The request that runs first also ends first, and its memory is then overwritten."""
    for first in ("parent", "child", "both"):
        parent = sim.prefill(f"parent-{first}", sim.tokens(edge, blocks=2))
        with sim.blame("FORK-1", *_WRONG):
            child = fork(sim, parent, f"child-{first}")
            early, late = (child, parent) if first == "child" else (parent, child)
            if first == "both":
                sim.decode(early, late)
            else:
                sim.decode(early)
            sim.decode(late, early, steps=sim.block)
            sim.finish(early)
            sim.overwrite_idle_memory()
            sim.decode(late)
        sim.finish(late)
    sim.serve("next-turn", late.tokens + sim.tokens(1))


@reaches("fork")
@case("FORK-1", "PAGE-3", needs=FORK, shape=SHAPES[:3], block=[1, 4], pages=48)
def beams_are_reordered_and_pruned(sim: Sim) -> None:
    """Some forks are forked again, or aborted, before they have run."""
    beams = [sim.prefill("beam", sim.tokens(-1, blocks=2))]
    with sim.blame("FORK-1", *_WRONG):
        for step in range(2 * sim.block + 2):
            while len(beams) < 5:
                parent = beams[-1 if step % 2 else 0]
                beams.append(fork(sim, parent, f"beam-{step}-{len(beams)}"))
            sim.abort(beams.pop(0 if step % 2 else -2), beams.pop(0))
            sim.decode(*beams)
    sim.finish(*beams)
    sim.serve("next-turn", beams[0].tokens + sim.tokens(1))


@reaches("fork")
@case("FORK-2", "PAGE-2", needs=FORK, edge=EDGES, pages=24)
def forks_share_their_whole_blocks(sim: Sim, edge: int) -> None:
    parent = sim.prefill("parent", sim.tokens(edge, blocks=4))
    before = sim.in_use()
    samples = [parent, *(fork(sim, parent, f"child-{n}") for n in range(2))]
    sim.decode(*samples)
    most = before + len(samples) * len(sim.driver.rules) * (1 + sim.spare_pages)
    message, found = "each fork has its own copy of the prompt", sim.in_use()
    sim.expect("FORK-2", found <= most, message, expected=f"at most {most} pages", found=found)


@reaches("fork", "no room")
@case("FORK-1", "PAGE-3", needs=FORK, shape=SHAPES[:3], edge=EDGES, pages=5)
def forks_outgrow_the_pool(sim: Sim, edge: int) -> None:
    """A fork may be refused, or may wait for a page to copy its last block into. A waiting fork can
    go on once there is room."""
    parent = sim.prefill("parent", sim.tokens(edge, blocks=2))
    with sim.blame("FORK-1", *_WRONG):
        for number in range(sum(pool.pages for pool in sim.driver.layout.pools) + 2):
            sim.do(Fork(parent.name, f"child-{number}"))
        sim.sample(*sim.live.values())
        sim.try_advance(*sim.live.values())
        for seq in list(sim.live.values()):
            sim.try_advance(seq)
            sim.abort(seq)
