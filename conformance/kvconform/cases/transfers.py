"""Asynchronous loads and saves, with an abort, a preemption or an eviction at every point."""

from functools import partial

from kvconform.cases.registry import DELAYED_POLICIES, EDGES, ON_OFF, case, reaches
from kvconform.driver.state import Seq
from kvconform.ops.steps import Step
from kvconform.ops.transfers import Transfer
from kvconform.protocol import Capability, Reason
from kvconform.sim.presets import POLICIES
from kvconform.sim.sim import Sim

SHAPES = ["llama", "gemma", "mamba-hybrid"]
LONE_SHAPES = ["window-only", "state-only"]
"""Models with a single group, whose table has gaps: a load brings only the end of its prefix."""
REASONS = ["aborted", "preempted"]
connector_case = partial(case, needs=[Capability.REUSE], connector=True, pages=24)


def start_load(sim: Sim, name: str, prompt: list[int], blocks: int) -> Seq:
    seq = sim.admit(name, prompt, external=blocks * sim.block, load="asynchronous")
    for _ in range(2):
        sim.do(Step({seq.name: seq.remaining}))
    sim.expect("CONN-6", name in sim.driver.connector.loads, f"{name} gets no pages for its load")
    return seq


def occupy_all_idle_memory(sim: Sim) -> list[Seq]:
    """Fill every idle page with a live request, so that a stray write shows. Return the fillers."""
    sim.overwrite_idle_memory()
    return sim.crowd()


@reaches("asynchronous load")
@connector_case("CONN-6", "KV-1", shape=SHAPES, block=[4, 32], local=[0, 2], evicting=ON_OFF)
@connector_case(
    "CONN-6", "KV-1", policy=DELAYED_POLICIES, local=[0, 2], evicting=[True], partial=True
)
def request_waits_for_its_load(sim: Sim, local: int, evicting: bool) -> None:
    prompt = sim.tokens(2, blocks=5)
    if local:
        tail = 0 if sim.config.has_state else 1
        sim.serve("earlier", prompt[: local * sim.block + tail])
    bystander = sim.prefill("bystander", sim.tokens(1))
    alice = start_load(sim, "alice", prompt, 4)
    sim.decode(bystander)
    sim.do(Transfer("alice", "load-writes"))
    sim.do(Step({alice.name: 1}))
    if evicting:
        sim.overwrite_idle_memory()
    sim.do(Transfer("alice", "load-ends"))
    sim.advance(alice)
    sim.decode(alice, bystander)
    sim.serve("bob", prompt)


@reaches("asynchronous load")
@connector_case("CONN-6", "KV-1", shape=SHAPES)
def pages_that_are_still_loading_are_no_hit(sim: Sim) -> None:
    prompt = sim.tokens(2, blocks=4)
    alice = start_load(sim, "alice", prompt, 3)
    with sim.blame("CONN-6", "REUSE-1", "KV-1"):
        bob = sim.prefill("bob", prompt)
    sim.do(Transfer("alice", "load-ends"))
    sim.advance(alice)
    sim.decode(alice, bob)


@reaches("asynchronous load")
@connector_case(
    "CONN-8",
    "KV-2",
    "PAGE-3",
    shape=SHAPES,
    reason=REASONS,
    point=["started", "done", "reported"],
    pages=12,
)
def request_ends_during_its_load(sim: Sim, reason: Reason, point: str) -> None:
    prompt = sim.tokens(2, blocks=4)
    alice = start_load(sim, "alice", prompt, 3)
    if point != "started":
        sim.do(Transfer("alice", "load-ends"))
    if point == "reported":
        sim.do(Step({}))
    sim.release(reason, alice)
    with sim.blame("CONN-8", "KV-2", "PAGE-3", "PAGE-4", "HYB-3"):
        fillers = occupy_all_idle_memory(sim)
        if point == "started":
            sim.do(Transfer("alice", "load-ends"))
        sim.idle()
        sim.abort(*fillers)
        sim.driver.usage()
    sim.serve("alice", prompt, external=3 * sim.block)


@reaches("asynchronous load", "save")
@connector_case("CONN-7", "CONN-8", "PAGE-3", first=["load", "save"], pages=12)
def request_ends_with_a_load_and_a_save(sim: Sim, first: str) -> None:
    """Alice's pages must be kept until both transfers have ended, and be freed only once."""
    sim.release("aborted", start_load(sim, "alice", sim.tokens(2, blocks=4), 3), save=True)
    ends = [Transfer("alice", "load-ends"), Transfer("alice", "save-ends")]
    for end in ends[:: 1 if first == "load" else -1]:
        fillers = occupy_all_idle_memory(sim)
        sim.do(end)
        sim.idle()
        sim.abort(*fillers)


@reaches("hit", "near miss")
@connector_case(
    "CONN-2",
    "PAGE-3",
    shape=["gemma", "mamba-hybrid", "deepseek-v4"],
    policy=POLICIES[:2],
    offered=[1, 3],
)
def load_ends_inside_what_one_group_has_cached(sim: Sim, offered: int) -> None:
    """Full attention has four blocks of the prompt. Windows and states may have none."""
    stem = sim.serve("alice", sim.tokens(blocks=7)).tokens[: 4 * sim.block]
    sim.decode(sim.prefill("bob", stem + sim.tokens(2), external=offered * sim.block))


@reaches("hit", "eviction")
@connector_case(
    "CONN-2",
    "KV-1",
    shape=SHAPES,
    load=["synchronous", "asynchronous"],
    local=[1, 2],
    pages=12,
)
def load_extends_a_hit_that_is_next_to_be_evicted(sim: Sim, load: str, local: int) -> None:
    """One group's pages for the load must not be those of another group's hit."""
    prompt = sim.tokens(1, blocks=local + 1)
    sim.serve("earlier", prompt[: local * sim.block])
    sim.overwrite_idle_memory(but=local)
    alice = sim.admit("alice", prompt, external=(local + 1) * sim.block, load=load)
    for _ in range(2):
        sim.do(Step({alice.name: len(prompt)}))
    if alice.name in sim.driver.connector.loads:
        sim.do(Transfer(alice.name, "load-ends"))
    sim.advance(alice)
    sim.decode(alice)


@reaches("abort")
@connector_case("CONN-8", "PAGE-3", offered=[0, 2], delayed=ON_OFF)
@connector_case("CONN-7", "PAGE-3", offered=0, delayed=False, saved=[True])
def request_ends_before_it_has_any_page(
    sim: Sim, offered: int, delayed: bool, saved: bool = False
) -> None:
    prompt, load = sim.tokens(2, blocks=3), "asynchronous" if delayed else "synchronous"
    alice = sim.admit("alice", prompt, external=offered * sim.block, load=load)
    sim.release("aborted", alice, save=saved)
    if "alice" in sim.driver.connector.loads:
        sim.do(Transfer("alice", "load-ends"))
    sim.idle()
    sim.serve("bob", prompt)


@reaches("asynchronous load")
@connector_case(
    "CONN-9",
    "KV-1",
    traits={"recovers_async_loads": True},
    shape=SHAPES + LONE_SHAPES,
    local=[0, 1],
    then=["run", "abort", "abort-first"],
)
def asynchronous_load_fails(sim: Sim, local: int, then: str) -> None:
    prompt = sim.tokens(2, blocks=5)
    if local:
        sim.serve("earlier", prompt[: sim.block])
    alice = start_load(sim, "alice", prompt, 4)
    if then == "abort-first":
        sim.abort(alice)
    sim.do(Transfer("alice", "load-fails"))
    with sim.blame("CONN-9", "KV-1", "KV-2", "PAGE-2"):
        sim.idle()
        if then == "run":
            sim.advance(alice)
        elif then == "abort":
            sim.abort(alice)
        sim.serve("bob", prompt)


@reaches("failed load")
@connector_case(
    "CONN-9",
    "KV-1",
    traits={"recovers_sync_loads": True},
    shape=SHAPES + LONE_SHAPES,
    sharer=ON_OFF,
    then=["run", "abort"],
)
@connector_case(
    "CONN-9", "KV-1", traits={"recovers_sync_loads": True}, sharer=[True], then=["abort"]
)
def synchronous_load_fails(sim: Sim, sharer: bool, then: str) -> None:
    """The step has run on garbage. Neither the loaded pages nor those it wrote may be reused."""
    prompt = sim.tokens(2, blocks=5)
    seqs = [sim.admit("alice", prompt, external=3 * sim.block, load="failing")]
    seqs += [sim.admit("sharer", prompt)] if sharer else []
    sim.do(Step({seq.name: len(prompt) for seq in seqs}))
    with sim.blame("CONN-9", "KV-1", "KV-2", "PAGE-2"):
        if then == "abort":
            sim.abort(seqs.pop(0))
        sim.advance(*seqs)
        sim.serve("bob", prompt)


@reaches("save", "no room")
@connector_case(
    "CONN-7", "PAGE-3", shape=SHAPES, edge=EDGES, reason=["finished", "aborted"], pages=10
)
@connector_case(
    "CONN-7", "PAGE-3", policy=DELAYED_POLICIES, edge=EDGES, reason=["finished"], pages=10
)
@connector_case("CONN-7", "PAGE-3", shape=SHAPES, edge=[0], reason=["preempted"], pages=10)
@connector_case("CONN-7", "PAGE-3", max_drafts=[1], edge=EDGES, reason=["finished"], pages=10)
def save_keeps_the_pages_of_an_ended_request(sim: Sim, edge: int, reason: Reason) -> None:
    alice = sim.prefill("alice", sim.tokens(edge - 2, blocks=3))
    sim.decode(alice, steps=2)
    sim.release(reason, alice, save=True)
    is_kept = "alice" in sim.driver.connector.saves
    sim.expect("CONN-7", is_kept, "the connector is not told that alice ended")
    sim.decode(sim.prefill("sharer", alice.tokens[:-1] + sim.tokens(1)))
    sim.do(Transfer("alice", "save-reads"))
    sim.abort(sim.live["sharer"], *occupy_all_idle_memory(sim))
    sim.do(Transfer("alice", "save-ends"))
    sim.idle()


@reaches("asynchronous load", "save")
@connector_case("CONN-7", "CONN-6", "PAGE-3", order=["01", "10"], shape=SHAPES[:2])
def transfers_end_in_any_order(sim: Sim, order: str) -> None:
    stem = sim.tokens(blocks=2)
    savers = [sim.prefill(f"saver-{n}", stem + sim.tokens(1)) for n in range(2)]
    sim.release("finished", *savers, save=True)
    loaders = [start_load(sim, f"loader-{n}", stem + sim.tokens(1, blocks=2), 3) for n in range(2)]
    for index in map(int, order):
        sim.do(Transfer(savers[index].name, "save-ends"))
        sim.do(Transfer(loaders[index].name, "load-ends"))
        sim.advance(loaders[index])
        sim.overwrite_idle_memory()
