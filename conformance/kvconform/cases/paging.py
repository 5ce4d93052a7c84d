"""Allocation, growth, refusal, abort and preemption. None of these cases needs reuse."""

from kvconform.cases.registry import BLOCKS, CHUNKS, EDGES, ON_OFF, case, reaches
from kvconform.driver.state import Seq
from kvconform.protocol import Reason
from kvconform.sim.presets import POLICIES
from kvconform.sim.sim import Sim


@reaches("decode into a new block")
@case("CALL-1", "CALL-2", "CALL-3", "KV-1", "PAGE-1", block=BLOCKS, chunk=CHUNKS, edge=EDGES)
def prefill_then_decode(sim: Sim, edge: int) -> None:
    alice = sim.prefill("alice", sim.tokens(edge, blocks=3))
    sim.decode(alice, steps=3)


@reaches("decode into a new block")
@case("KV-1", "PAGE-1", "PAGE-4", block=BLOCKS)
def decode_from_a_single_token(sim: Sim) -> None:
    alice = sim.prefill("alice", sim.tokens(1))
    sim.decode(alice, steps=2 * sim.block + 2)


@reaches("batch", "decode into a new block")
@case("KV-2", "PAGE-1", "PAGE-4", block=BLOCKS, chunk=["long", "whole"])
def neighbours_cross_boundaries_in_one_batch(sim: Sim) -> None:
    seqs = [sim.admit(f"r{n}", sim.tokens(max(1, 2 * sim.block - n))) for n in range(5)]
    sim.advance(*seqs)
    sim.decode(*seqs, steps=6)


@reaches("prefill beside decode")
@case("KV-1", "KV-2", block=BLOCKS)
def prefill_and_decode_share_a_batch(sim: Sim) -> None:
    alice = sim.prefill("alice", sim.tokens(-1, blocks=2))
    bob = sim.admit("bob", sim.tokens(1, blocks=4))
    for _ in range(4):
        sim.sample(alice)
        sim.advance(bob, alice, count=sim.block + 1)


@reaches("batch", "decode into a new block")
@case("KV-2", "PAGE-2", "PAGE-4", block=[16, 32], pages=1200)
def hundreds_of_requests_in_one_batch(sim: Sim) -> None:
    seqs = [sim.admit(f"r{n}", sim.tokens(sim.block + n % (sim.block + 3))) for n in range(300)]
    sim.advance(*seqs)
    sim.decode(*seqs, steps=2)
    sim.finish(*seqs[::2])
    sim.decode(*seqs[1::2])


@reaches("chunked prefill", "hit")
@case("KV-1", "PAGE-1", block=[16, 128], pages=4300)
def prompt_of_tens_of_thousands_of_tokens(sim: Sim) -> None:
    sim.chunk = 8192
    alice = sim.prefill("alice", sim.tokens(min(2**16, 2**12 * sim.block) + 5))
    sim.decode(alice, steps=2)
    sim.finish(alice)
    sim.serve("bob", alice.tokens)


@reaches("decode")
@case("PAGE-2", block=BLOCKS, chunk=["long", "whole"], pages=8)
def request_may_fill_the_whole_pool(sim: Sim) -> None:
    alice = sim.prefill("alice", sim.tokens(-1, blocks=sim.pool_blocks))
    sim.decode(alice)


@reaches("no room", "decode")
@case("KV-2", "PAGE-2", "PAGE-3", block=BLOCKS, edge=EDGES, pages=12)
def refusal_leaves_live_data_intact(sim: Sim, edge: int) -> None:
    alice = sim.prefill("alice", sim.tokens(edge, blocks=3))
    fillers = sim.crowd()
    prompt = sim.tokens(blocks=4)
    for _ in range(2):
        sim.abort(sim.try_prefill("bob", prompt))
    sim.finish(*fillers)
    sim.decode(alice, sim.prefill("bob", prompt))


@reaches("no room", "decode")
@case("KV-2", "PAGE-2", "PAGE-3", block=BLOCKS, pages=8)
def refused_decode_goes_on_once_there_is_room(sim: Sim) -> None:
    alice = sim.prefill("alice", sim.tokens(blocks=2))
    fillers = sim.crowd()
    sim.sample(alice)
    sim.try_advance(alice)
    sim.abort(*fillers)
    sim.advance(alice)
    sim.decode(alice, steps=2)


@reaches("no room", "batch")
@case("KV-2", "PAGE-3", block=BLOCKS, chunk=["short", "long"], pages=10)
def batch_that_only_partly_fits(sim: Sim) -> None:
    admitted = [sim.try_admit(f"r{n}", sim.tokens(n - 1, blocks=4)) for n in range(4)]
    waiting = [seq for seq in admitted if seq]
    while waiting and not sim.try_advance(*waiting):
        sim.release("preempted", waiting.pop())


@reaches("decode")
@case("PAGE-1", block=16, max_seq_len=[64, 66, 79])
def request_reaches_the_longest_length(sim: Sim) -> None:
    """The last token that `max_seq_len` allows is sampled, and never computed."""
    alice = sim.prefill("alice", sim.tokens(sim.config.llm_args["max_seq_len"] - 3))
    sim.decode(alice, steps=2)


@reaches("no room")
@case("CALL-1", "KV-2", "PAGE-3", block=BLOCKS, chunk=["long", "whole"], pages=6)
def prompt_longer_than_the_pool(sim: Sim) -> None:
    alice = sim.prefill("alice", sim.tokens(blocks=1))
    sim.try_prefill("giant", sim.tokens(1, blocks=sim.driver.room))
    sim.decode(alice)


def _after_steps(sim: Sim, prompt: list[int], steps: int) -> Seq:
    alice = sim.admit("alice", prompt)
    for _ in range(steps):
        if not alice.remaining:
            sim.sample(alice)
        sim.advance(alice, count=sim.chunk)
    return alice


@reaches("abort")
@case("KV-1", "PAGE-3", "REUSE-1", block=BLOCKS, steps=[0, 1, 2, 3, 5], chunk="long")
@case(
    "KV-1",
    "PAGE-3",
    block=[4, 32],
    steps=[0, 1, 3, 5],
    policy=POLICIES,
    partial=ON_OFF,
    chunk="long",
)
@case("KV-1", "PAGE-3", block=[4, 32], steps=[1, 2], evicted=[True], chunk="long")
def abort_between_any_two_steps(sim: Sim, steps: int, evicted: bool = False) -> None:
    bystander = sim.prefill("bystander", sim.tokens(1, blocks=1))
    alice = _after_steps(sim, sim.tokens(blocks=4), steps)
    sim.abort(alice)
    if evicted:
        sim.overwrite_idle_memory()
    sim.decode(bystander, sim.prefill("bob", alice.tokens + sim.tokens(1)))


@reaches("preemption")
@case("KV-1", "KV-2", "PAGE-3", block=BLOCKS, steps=[0, 1, 3, 5], evicted=ON_OFF, chunk="long")
@case(
    "KV-1", "PAGE-3", block=[4, 32], steps=[1, 3, 5], policy=POLICIES, evicted=ON_OFF, chunk="long"
)
def preempt_between_any_two_steps(sim: Sim, steps: int, evicted: bool) -> None:
    alice = _after_steps(sim, sim.tokens(-1, blocks=4), steps)
    sim.preempt(alice)
    if evicted:
        sim.overwrite_idle_memory()
    sim.decode(sim.resume(alice), steps=3)


@reaches("decode")
@case("KV-1", "PAGE-3", block=[1, 16], reason=["finished", "aborted", "preempted"])
def released_id_is_used_for_another_prompt(sim: Sim, reason: Reason) -> None:
    for blocks in (3, 1, 4):
        alice = sim.prefill("alice", sim.tokens(1, blocks=blocks))
        sim.decode(alice)
        sim.release(reason, alice)


@reaches("eviction", "hit after eviction")
@case("PAGE-2", "PAGE-3", "KV-1", block=BLOCKS, pages=12)
@case("PAGE-3", "KV-1", block=[4, 32], policy=POLICIES, partial=ON_OFF, pages=12)
def pool_turns_over_many_times(sim: Sim) -> None:
    resident = sim.prefill("resident", sim.tokens(1, blocks=1))
    stem = sim.tokens(blocks=3)
    for n in range(14):
        shared = stem[: n * len(stem) // 9 % (len(stem) + 1)]
        visitor = sim.prefill(f"visitor-{n}", shared + sim.tokens(1 + n % 3, blocks=n % 2))
        sim.decode(visitor)
        sim.release("aborted" if n % 4 == 3 else "finished", visitor)
    sim.decode(resident)


@reaches("hit")
@case("REUSE-2", "REUSE-1", block=BLOCKS, blocks=[1, 3], edge=[0, 1])
@case("REUSE-2", block=[4, 32], blocks=[1, 3], edge=EDGES, policy=POLICIES, partial=[True])
def last_prompt_token_is_computed(sim: Sim, blocks: int, edge: int) -> None:
    prompt = sim.tokens(edge, blocks=blocks)
    sim.decode(sim.prefill("alice", prompt), steps=2)
    sim.decode(sim.prefill("bob", prompt), sim.prefill("carol", prompt[:1]))
