"""A prefill server that hands its KV over to a decode server."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from kvconform.cases.registry import EDGES, case, reaches
from kvconform.cases.transfers import occupy_all_idle_memory
from kvconform.driver.driver import MOST_IDLE_STEPS
from kvconform.driver.state import Seq
from kvconform.ops.steps import Step
from kvconform.ops.transfers import Transfer
from kvconform.protocol import Capability
from kvconform.sim.presets import POLICIES
from kvconform.sim.sim import Sim

SHAPES = ["llama", "gemma", "mamba-hybrid"]
disaggregated = partial(case, needs=[Capability.DISAGGREGATED], connector=True)
_WRONG = "KV-1", "KV-2", "CONN-2", "CONN-3", "CONN-6", "CONN-7", "PAGE-1", "REUSE-1"


@contextmanager
def decode_server(sim: Sim, times: int = 1) -> Iterator[Sim]:
    """A second manager, with blocks `times` as long if the backend takes that size."""
    sizes, block = sim.subject.declaration.block_sizes, sim.block * times
    block = block if sizes is None or block in sizes else sim.block
    tokens = sim.config.setting("max_tokens") * block // sim.block
    config = sim.config.with_settings(tokens_per_block=block, max_tokens=tokens)
    with sim.sibling("decode", llm_args=config.llm_args) as decode:
        yield decode


def offer(prefill: Sim, name: str, prompt: list[int]) -> None:
    """Compute the prompt on the prefill server, which keeps its pages for the transfer."""
    prefill_only = Capability.PREFILL_ONLY in prefill.driver.capabilities
    prefill.release("finished", prefill.prefill(name, prompt, prefill_only=prefill_only), save=True)
    is_kept = name in prefill.driver.connector.saves
    prefill.expect("CONN-7", is_kept, f"the connector is not told that {name} ended")


def ask(decode: Sim, name: str, prompt: list[int]) -> Seq:
    """Admit the prompt on the decode server, with the token that the prefill server sampled."""
    return decode.admit(name, prompt + decode.tokens(1), external=len(prompt), load="asynchronous")


def await_pages(decode: Sim, seq: Seq) -> bool:
    """Step until the request's load begins. Return False if the request begins no load."""
    for _ in range(MOST_IDLE_STEPS):
        decode.do(Step({seq.name: 1}))
        if seq.first_step or seq.name in decode.driver.connector.loads:
            break
    return seq.name in decode.driver.connector.loads


def hand_over(prefill: Sim, decode: Sim, name: str, prompt: list[int]) -> Seq:
    offer(prefill, name, prompt)
    seq = ask(decode, name, prompt)
    is_loading = await_pages(decode, seq)
    for side in prefill, decode:
        side.overwrite_idle_memory()
    prefill.do(Transfer(name, "save-ends"))
    prefill.idle()
    if is_loading:
        decode.do(Transfer(name, "load-ends"))
    decode.advance(seq)
    return seq


@reaches("asynchronous load", "save")
@disaggregated(
    "DISAGG-1",
    shape=[*SHAPES, "sinks", "deepseek-v4", "state-only"],
    edge=EDGES,
    times=[1, 2],
    policy=POLICIES[:2],
    pages=24,
)
def prompt_moves_to_the_decode_server(sim: Sim, edge: int, times: int) -> None:
    """The second prompt forks off inside a block that the first request still reads. The third is
    a next turn, of which the decode server has more cached than the prefill server."""
    with decode_server(sim, times) as decode, sim.blame("DISAGG-1", *_WRONG):
        prompt = sim.tokens(edge, blocks=4)
        alice = hand_over(sim, decode, "alice", prompt)
        bob = hand_over(sim, decode, "bob", prompt[:-2] + sim.tokens(1, blocks=1))
        decode.decode(alice, bob, steps=decode.block)
        decode.finish(alice)
        decode.decode(hand_over(sim, decode, "next-turn", alice.tokens + sim.tokens(2)), bob)
        decode.serve("again", prompt + sim.tokens(1))


@reaches("save")
@disaggregated(
    "DISAGG-2", shape=SHAPES, trouble=["before-pages", "in-transfer", "on-arrival"], pages=12
)
@disaggregated(
    "DISAGG-2",
    traits={"recovers_async_loads": True},
    shape=SHAPES,
    trouble=["prefill-gives-up", "both-give-up"],
    pages=12,
)
def hand_over_is_cut_short(sim: Sim, trouble: str) -> None:
    """The decode server aborts, or the prefill server lets its pages go and the load fails."""
    prompt = sim.tokens(2, blocks=3)
    with (
        decode_server(sim) as decode,
        sim.blame("DISAGG-2", "PAGE-2", "PAGE-3", "PAGE-4", *_WRONG),
    ):
        offer(sim, "alice", prompt)
        alice = ask(decode, "alice", prompt)
        if trouble != "before-pages":
            is_loading = await_pages(decode, alice)
            if is_loading and trouble == "on-arrival":
                decode.do(Transfer("alice", "load-ends"))
        if trouble != "prefill-gives-up":
            decode.abort(alice)
        fillers = {side: occupy_all_idle_memory(side) for side in (sim, decode)}
        sim.do(Transfer("alice", "save-ends"))
        if "alice" in decode.driver.connector.loads:
            fails = trouble in ("prefill-gives-up", "both-give-up")
            decode.do(Transfer("alice", "load-fails" if fails else "load-ends"))
        for side, seqs in fillers.items():
            side.idle()
            side.abort(*seqs)
        decode.advance(*decode.live.values())
        decode.abort_all()
        decode.decode(hand_over(sim, decode, "retry", prompt))


@reaches("asynchronous load")
@disaggregated("DISAGG-3", shape=SHAPES, loaded=[3, 4, 6], rest=[1, 9], pages=12)
@disaggregated("DISAGG-3", loaded=[3, 4], rest=[0], max_drafts=[1], pages=12)
def loads_leave_room_for_each_other(sim: Sim, loaded: int, rest: int) -> None:
    """The requests' loads alone would fill the pool. The loads that began last end first."""
    for number in range(sim.driver.room // loaded + 1):
        prompt = sim.tokens(rest, blocks=loaded)
        external = min(loaded * sim.block, len(prompt) - 1)
        sim.admit(f"r{number}", prompt, external=external, load="asynchronous")
    _all_get_to_run(sim, reversed)


@reaches("asynchronous load")
@disaggregated("DISAGG-3", shape=SHAPES, pages=12)
def later_load_leaves_room_for_an_earlier_prompt(sim: Sim) -> None:
    """Each request fits when it is admitted, but bob's load takes the pages that alice needs for
    the rest of her prompt."""
    for name, loaded, length in ("alice", 2, 10), ("bob", 6, 7):
        sim.admit(name, sim.tokens(blocks=length), external=loaded * sim.block, load="asynchronous")
    _all_get_to_run(sim, iter)


def _all_get_to_run(sim: Sim, order: Callable[[list[str]], Iterator[str]]) -> None:
    """Step until every request has finished. After each step, the first load in `order` ends."""
    idle_steps = 0
    while sim.live:
        sim.do(Step({seq.name: seq.remaining for seq in sim.live.values()}))
        loads = list(order(list(sim.driver.connector.loads)))[:1]
        for name in loads:
            sim.do(Transfer(name, "load-ends"))
        done = [seq for seq in sim.live.values() if not seq.remaining]
        sim.finish(*done)
        idle_steps = 0 if done or loads else idle_steps + 1
        message = f"{', '.join(sim.live)} wait for each other, although every load has ended"
        sim.expect("DISAGG-3", idle_steps <= 2 * MOST_IDLE_STEPS, message, found=sim.driver.usage())
