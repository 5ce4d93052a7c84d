"""Whole-block reuse: what must hit, what must not, and who keeps shared pages alive."""

from kvconform.cases.registry import BLOCKS, CHUNKS, EDGES, ON_OFF, REUSE, case, reaches
from kvconform.driver.state import Seq
from kvconform.ops.steps import Revert
from kvconform.protocol import Capability
from kvconform.sim.premises import Premise
from kvconform.sim.presets import POLICIES
from kvconform.sim.sim import VOCABULARY, Sim


@reaches("hit")
@case("REUSE-3", "KV-1", needs=REUSE, block=BLOCKS, chunk=CHUNKS, edge=EDGES, partial=ON_OFF)
def repeated_prompt_hits(sim: Sim, edge: int) -> None:
    prompt = sim.tokens(edge, blocks=3)
    sim.serve("alice", prompt)
    bob = sim.prefill("bob", prompt)
    is_kept = sim.driver.settings.traits.keeps_preempted or sim.meets(Premise.COMPUTED_ONCE)
    if is_kept and sim.meets(Premise.NO_EVICTION, Premise.FULL_ATTENTION):
        whole = (len(prompt) - 1) // sim.block * sim.block
        sim.expect_hit("REUSE-3", bob, whole, len(prompt) - 1)
    sim.decode(bob, steps=2)


@reaches("hit", "near miss")
@case("REUSE-3", "REUSE-1", needs=REUSE, block=BLOCKS, edge=EDGES, policy=POLICIES, partial=ON_OFF)
def fork_hits_up_to_the_fork(sim: Sim, edge: int) -> None:
    stem = sim.tokens(edge, blocks=2)
    alice = sim.prefill("alice", stem + sim.tokens(blocks=2))
    bob = sim.prefill("bob", stem + sim.tokens(blocks=2))
    sim.decode(alice, bob)
    sim.finish(alice, bob)
    for parent in (alice, bob):
        sim.prefill(f"child-of-{parent}", parent.tokens + sim.tokens(2))


@reaches("hit", "near miss")
@case("REUSE-3", needs=REUSE, block=BLOCKS, partial=ON_OFF)
def branches_at_every_depth_all_stay_reusable(sim: Sim) -> None:
    trunk = sim.serve("trunk", sim.tokens(1, blocks=6)).tokens
    depths = (4, 1, 5, 2, 4)
    branches = [trunk[: depth * sim.block] + sim.tokens(1, blocks=2) for depth in depths]
    for index, prompt in enumerate([*branches, trunk, *branches]):
        sim.serve(f"r{index}", prompt)


@reaches("hit", "near miss")
@case("REUSE-3", needs=REUSE, block=[1, 16], pages=400)
def one_prefix_with_many_continuations(sim: Sim) -> None:
    stem = sim.tokens(1, blocks=1)
    prompts = [stem + sim.tokens(blocks=1) for _ in range(70)]
    for index, prompt in enumerate(prompts):
        sim.serve(f"first-{index}", prompt)
    for index, prompt in enumerate([*prompts[::9], prompts[-1]]):
        sim.serve(f"again-{index}", prompt + sim.tokens(1))


@reaches("hit", "near miss")
@case("REUSE-1", "KV-1", needs=REUSE, block=BLOCKS, partial=ON_OFF)
def equal_block_after_another_prefix_is_no_hit(sim: Sim) -> None:
    first, second, third, other = (sim.tokens(blocks=1) for _ in range(4))
    end = sim.tokens(1)
    sim.serve("alice", first + second + third + end)
    sim.serve("other", other + end)
    sim.serve("other-head", other + second + third + end)
    sim.serve("shifted", second + third + end)
    sim.serve("swapped", first + third + second + end)
    sim.serve("repeated", first + first + first + end)
    sim.serve("repeated-again", first + first + first + first + end)


@reaches("hit", "near miss")
@case("REUSE-1", "KV-1", needs=REUSE, block=BLOCKS, partial=ON_OFF, pages=128)
def one_changed_token_ends_the_hit(sim: Sim) -> None:
    prompt = sim.serve("alice", sim.tokens(1, blocks=3)).tokens
    size = sim.block
    for position in sorted({0, size - 1, size, size + size // 2, 2 * size - 1, 3 * size - 1}):
        changed = [*prompt[:position], *sim.tokens(1), *prompt[position + 1 :]]
        sim.serve(f"changed-at-{position}", changed)


@reaches("hit", "near miss")
@case("REUSE-1", "KV-1", needs=REUSE, block=[4, 16, 128], pages=128)
def blocks_that_weak_keys_confuse(sim: Sim) -> None:
    """The blocks collide under a sum, a XOR, truncated ids, joined digits or a small polynomial."""
    stem, rest = sim.tokens(blocks=1), sim.tokens(sim.block - 1)
    pairs = [(1, 23), (23, 1), (12, 3), (2, 22), (0, 54), (0, 23 + 256), (0, 0), (0, 1), (1, 0)]
    limit = sim.driver.settings.traits.token_limit
    pairs += [((1 + 2**bit) % limit, 23) for bit in (8, 16, 17, 24, 30)]
    pairs += [(limit - 1, 23), (limit - 2, 23)]
    for index, pair in enumerate(pairs):
        sim.serve(f"r{index}", [*stem, *pair, *rest])
    sim.serve("largest-again", [*stem, *pairs[-2], *rest])


@reaches("miss")
@case("REUSE-1", "KV-1", needs=REUSE, block=[16, 128], pages=300)
def thue_morse_prompts_do_not_collide(sim: Sim) -> None:
    """The Thue-Morse sequence and its complement collide under any polynomial hash modulo 2**64."""
    bits = [index.bit_count() % 2 for index in range(1024)]
    letters, tail = [7, VOCABULARY - 1], sim.tokens(1, blocks=1)
    sim.serve("alice", [letters[bit] for bit in bits] + tail)
    sim.serve("bob", [letters[1 - bit] for bit in bits] + tail)


@reaches("hit")
@case("REUSE-1", "KV-1", needs=REUSE, block=[4, 32], partial=ON_OFF)
def padding_is_not_a_token(sim: Sim) -> None:
    stem = sim.tokens(1, blocks=1)
    sim.serve("short", stem)
    sim.serve("padded", stem + [0] * sim.block)
    sim.serve("zeros", [0] * (2 * sim.block + 1))


def _expect_shared_stem(sim: Sim, first: Seq, other: Seq) -> None:
    """Expect both requests to have the same pages for as much of the stem as both have hit."""
    driver = sim.driver
    if not (driver.layout.traits.has_pages and sim.meets(Premise.COMPUTED_ONCE)):
        return
    if sim.config.store:  # A hit may have been loaded into pages of the request's own.
        return
    shared = min(2 * sim.block, first.local_hit, other.local_hit) // sim.block
    for group, rule in enumerate(driver.rules):
        if rule.keeps_all:
            tables = (driver.pages(seq, group)[:shared] for seq in (other, first))
            sim.expect_equal("REUSE-5", f"{other}'s table", *tables)


@reaches("hit on a live request", "eviction")
@case("KV-2", "REUSE-5", needs=REUSE, block=BLOCKS, leaver=["alice", "bob"], policy=POLICIES)
def shared_prefix_outlives_either_owner(sim: Sim, leaver: str) -> None:
    stem = sim.tokens(blocks=2)
    sim.serve("seed", stem + sim.tokens(1))
    alice, bob = (sim.prefill(name, stem + sim.tokens(1)) for name in ("alice", "bob"))
    _expect_shared_stem(sim, alice, bob)
    sim.finish(sim.live[leaver])
    sim.overwrite_idle_memory()
    sim.decode(*sim.live.values())


@reaches("hit on a live request", "batch")
@case("KV-2", "PAGE-3", "REUSE-5", needs=REUSE, block=[1, 16], pages=1300)
def hundreds_share_one_prefix(sim: Sim) -> None:
    """More sharers than an 8-bit reference count holds."""
    stem = sim.tokens(blocks=2)
    sim.serve("seed", stem + sim.tokens(1))
    seqs = [sim.admit(f"r{n}", stem + sim.tokens(1)) for n in range(260)]
    sim.advance(*seqs)
    _expect_shared_stem(sim, seqs[0], seqs[-1])
    sim.finish(*seqs[:4])
    sim.overwrite_idle_memory()
    sim.finish(*seqs[4:-1])


@reaches("duplicates", "hit after eviction")
@case(
    "KV-2",
    "PAGE-3",
    "REUSE-3",
    needs=REUSE,
    block=BLOCKS,
    chunk=["short", "whole"],
    leaver=[0, 1],
    policy=POLICIES,
)
def same_prefix_computed_twice_at_once(sim: Sim, leaver: int) -> None:
    stem = sim.tokens(1, blocks=2)
    pair = [sim.admit(name, stem + sim.tokens(blocks=1)) for name in ("alice", "bob")]
    sim.advance(*pair)
    sim.decode(*pair)
    sim.finish(pair.pop(leaver))
    sim.serve("carol", pair[0].tokens + sim.tokens(1))
    sim.overwrite_idle_memory()
    sim.decode(*pair, steps=2)
    sim.finish(*pair)
    sim.serve("dave", pair[0].tokens)


@reaches("duplicates", "hit after eviction")
@case("KV-1", "KV-2", "PAGE-3", needs=REUSE, block=BLOCKS, partial=ON_OFF)
def twins_overtake_each_other(sim: Sim) -> None:
    prompt = sim.tokens(2, blocks=4)
    alice, bob = sim.admit("alice", prompt), sim.admit("bob", prompt)
    for seq, blocks in ((alice, 1), (bob, 2), (alice, 2)):
        sim.advance(seq, count=blocks * sim.block + 1)
    sim.abort(alice)
    sim.overwrite_idle_memory()
    sim.advance(bob)
    sim.serve("carol", prompt)


@reaches("chunked prefill", "hit")
@case("REUSE-1", "KV-1", needs=REUSE, block=BLOCKS, edge=[0, 1])
def admitted_prompt_is_not_yet_reusable(sim: Sim, edge: int) -> None:
    prompt = sim.tokens(edge, blocks=4)
    alice = sim.admit("alice", prompt)
    sim.advance(alice, count=sim.block + edge)
    sim.prefill("bob", prompt)
    sim.advance(alice)


@reaches("revert", "hit")
@case(
    "REVERT-1",
    "KV-1",
    needs=[*REUSE, Capability.REVERT],
    block=[4, 32],
    shape=["llama", "gemma"],
    live=ON_OFF,
)
def reverted_chunk_is_not_reusable(sim: Sim, live: bool) -> None:
    """A manager may index blocks when it reserves them. Only bob's reading them shows that they
    were never computed."""
    alice = sim.admit("alice", sim.tokens(1, blocks=4))
    sim.advance(alice, count=sim.block)
    sim.do(Revert({alice.name: 2 * sim.block}))
    if not live:
        sim.preempt(alice)
    with sim.blame("REVERT-1", "REUSE-1", "KV-1"):
        sim.serve("bob", alice.tokens)


@reaches("hit")
@case("KV-2", "PAGE-2", needs=REUSE, block=BLOCKS, partial=ON_OFF, pages=12)
def hit_is_held_until_its_request_runs(sim: Sim) -> None:
    prompt = sim.serve("alice", sim.tokens(2, blocks=2)).tokens
    bob = sim.admit("bob", prompt + sim.tokens(1))
    sim.overwrite_idle_memory()
    sim.advance(bob)


@reaches("no room", "hit")
@case("CALL-1", "KV-2", "PAGE-3", needs=REUSE, block=BLOCKS, partial=ON_OFF, pages=8)
def hit_whose_remainder_does_not_fit(sim: Sim) -> None:
    """The hit's own idle pages are all that is left, and must not count as room as well."""
    prompt = sim.serve("alice", sim.tokens(blocks=3)).tokens
    holder = sim.filler(sim.pool_blocks - 3)
    longer = prompt + sim.tokens(1, blocks=1)
    for _ in range(2):
        sim.abort(sim.try_prefill("bob", longer))
    sim.abort(holder)
    sim.serve("bob", longer)


@reaches("eviction", "hit after eviction")
@case("KV-1", "REUSE-3", needs=REUSE, block=BLOCKS, lost=["tail", "all"], policy=POLICIES, pages=16)
def evicted_prefix_is_computed_and_cached_again(sim: Sim, lost: str) -> None:
    prompt = sim.serve("alice", sim.tokens(1, blocks=4)).tokens
    sim.leave_room_for(2 if lost == "tail" else 0)
    sim.serve("bob", prompt)
    sim.serve("carol", prompt)


@reaches("decode", "hit")
@case("REUSE-6", "KV-1", needs=REUSE, block=BLOCKS, edge=EDGES, policy=POLICIES, partial=ON_OFF)
def next_turn_begins_with_the_reply(sim: Sim, edge: int) -> None:
    alice = sim.prefill("alice", sim.tokens(max(1, 2 * sim.block - 3)))
    sim.decode(alice, steps=3 + edge)
    sim.sample(alice)
    sim.finish(alice)
    sim.decode(sim.prefill("next-turn", alice.tokens + sim.tokens(2)))


@reaches("preemption")
@case("REUSE-6", "KV-1", needs=REUSE, block=[4, 16], partial=ON_OFF)
def sampled_token_is_dropped_and_replaced(sim: Sim) -> None:
    """The token that would have completed a block is sampled, and the next turn has another."""
    prompt = sim.tokens(-1, blocks=2)
    alice = sim.prefill("alice", prompt)
    sim.sample(alice)
    sim.decode(sim.resume(sim.preempt(alice), tokens=prompt + sim.tokens(2)))
    sim.serve("bob", alice.tokens + sim.tokens(2))


@reaches("miss")
@case(
    "REUSE-4",
    needs=[*REUSE, Capability.ENABLE_BLOCK_REUSE],
    block=BLOCKS,
    policy=POLICIES,
    reuse=False,
)
def reuse_can_be_turned_off(sim: Sim) -> None:
    prompt = sim.tokens(2, blocks=2)
    alice = sim.prefill("alice", prompt)
    sim.decode(alice, sim.prefill("bob", prompt))
    sim.finish(alice)
    sim.expect_equal("REUSE-4", "carol's hit", sim.visit("carol", alice.tokens), 0)


@reaches("no room", "hit")
@case("REUSE-3", needs=REUSE, block=[4, 32], shares=ON_OFF, pages=12)
def prompt_that_can_never_fit_evicts_nothing(sim: Sim, shares: bool) -> None:
    prompt = sim.serve("alice", sim.tokens(1, blocks=2)).tokens
    giant = (prompt if shares else []) + sim.tokens(1, blocks=sim.driver.room)
    sim.abort(sim.try_prefill("giant", giant))
    sim.serve("bob", prompt)
