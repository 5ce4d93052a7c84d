"""Hits that end inside a block."""

from kvconform.cases.registry import ON_OFF, WIDE_BLOCKS, case, reaches
from kvconform.protocol import Capability
from kvconform.sim.premises import Premise
from kvconform.sim.presets import POLICIES
from kvconform.sim.sim import Sim

PARTIAL = [Capability.REUSE, Capability.PARTIAL_REUSE]
OFFSETS = ["first", "middle", "last"]


def _offset(sim: Sim, name: str) -> int:
    return {"first": 1, "middle": sim.block // 2, "last": sim.block - 1}[name]


@reaches("partial hit")
@case("PART-1", "KV-2", needs=PARTIAL, block=WIDE_BLOCKS, at=OFFSETS, live=ON_OFF, policy=POLICIES)
def fork_inside_a_whole_block(sim: Sim, at: str, live: bool) -> None:
    alice = sim.prefill("alice", sim.tokens(1, blocks=3))
    if not live:
        sim.finish(alice)
    bob = sim.prefill("bob", alice.tokens[: sim.block + _offset(sim, at)] + sim.tokens(blocks=1))
    sim.decode(bob)
    sim.serve("alice-again", alice.tokens)
    sim.serve("bob-again", bob.tokens)


@reaches("partial hit")
@case("PART-1", "KV-2", needs=PARTIAL, block=WIDE_BLOCKS, blocks=[0, 2], policy=POLICIES)
def owner_decodes_on_in_a_shared_tail(sim: Sim, blocks: int) -> None:
    prompt = sim.tokens(sim.block - 2, blocks=blocks)
    alice = sim.prefill("alice", prompt)
    sim.decode(alice)
    others = [sim.admit(name, prompt + sim.tokens(1)) for name in ("bob", "carol")]
    sim.decode(alice)
    sim.advance(*others)
    sim.decode(alice, *others, steps=2)
    sim.finish(alice, *others)
    for seq in (alice, *others):
        sim.serve(f"{seq}-again", seq.tokens)


@reaches("duplicates", "hit")
@case("KV-2", "PART-1", needs=PARTIAL, block=WIDE_BLOCKS, policy=POLICIES)
def tail_that_is_a_prefix_of_a_cached_block(sim: Sim) -> None:
    """The short request's last block begins like a whole block of the long one. It must not be
    given that block's page, as it would decode into it."""
    prompt = sim.tokens(1, blocks=2)
    short, long = sim.admit("short", prompt[: sim.block + 2]), sim.admit("long", prompt)
    sim.advance(long)
    sim.advance(short)
    sim.decode(short, long, steps=2)
    sim.serve("again", prompt)


@reaches("partial hit")
@case("PART-1", needs=PARTIAL, block=[16, 128], order=["012", "210", "120"], policy=POLICIES)
def longest_of_several_partial_matches_wins(sim: Sim, order: str) -> None:
    stem, inner = sim.tokens(blocks=1), sim.tokens(blocks=1)
    for rank in map(int, order):
        sim.serve(f"r{rank}", stem + inner[: 3 + 4 * rank] + sim.tokens(blocks=1))
    for shared in (13, 9, 2):
        sim.visit(f"shares-{shared}", stem + inner[:shared] + sim.tokens(2))


@reaches("partial hit")
@case("PART-1", "KV-1", "PAGE-3", needs=PARTIAL, block=WIDE_BLOCKS, policy=POLICIES)
def tail_grows_turn_by_turn(sim: Sim) -> None:
    prompt = sim.tokens(max(1, 2 * sim.block - 4))
    for turn in range(7):
        sim.serve(f"turn-{turn}", prompt + sim.tokens(turn % 2))
        prompt += sim.tokens(1)
    sim.serve("shorter", prompt[: 2 * sim.block - 1])


@reaches("partial hit", "eviction")
@case("KV-1", "PAGE-3", needs=PARTIAL, block=WIDE_BLOCKS, policy=POLICIES, pages=10)
def source_of_a_copy_survives_until_it_is_copied(sim: Sim) -> None:
    alice = sim.serve("alice", sim.tokens(2, blocks=1))
    bob = sim.admit("bob", alice.tokens + sim.tokens(1))
    sim.overwrite_idle_memory()
    sim.filler(sim.pool_blocks - 6)
    sim.try_advance(sim.admit("eve", sim.tokens(blocks=3)), bob)


@reaches("partial hit", "abort")
@case("PAGE-3", "PART-1", needs=PARTIAL, block=WIDE_BLOCKS)
def partial_hit_is_withdrawn_before_it_runs(sim: Sim) -> None:
    prompt = sim.serve("alice", sim.tokens(2, blocks=1)).tokens
    for _ in range(3):
        sim.visit("bob", prompt + sim.tokens(1))
    sim.serve("carol", prompt)


@reaches("hit after eviction")
@case("PAGE-5", needs=PARTIAL, block=WIDE_BLOCKS, pages=6)
def prompt_that_fills_the_pool_comes_twice(sim: Sim) -> None:
    prompt = sim.tokens(blocks=sim.pool_blocks)
    alice = sim.try_prefill("alice", prompt)
    message = "an empty pool refuses a prompt that leaves it the declared `spare_pages`"
    sim.expect("PAGE-3", alice, message, request=f"alice, with {sim.pool_blocks} blocks")
    sim.finish(alice)
    message = "a prompt that ran on the empty pool is refused when it comes again"
    sim.expect("PAGE-5", sim.try_prefill("bob", prompt), message)


@reaches("hit", "near miss")
@case(
    "PART-2",
    needs=[Capability.REUSE],
    block=WIDE_BLOCKS,
    at=OFFSETS,
    policy=POLICIES,
    partial=False,
)
def hits_end_on_boundaries_without_partial_reuse(sim: Sim, at: str) -> None:
    alice = sim.serve("alice", sim.tokens(_offset(sim, at), blocks=2))
    sim.serve("inside", alice.tokens[: sim.block + _offset(sim, at)] + sim.tokens(2))
    sim.serve("past-the-tail", alice.tokens + sim.tokens(2))
    sim.decode(sim.prefill("exactly-the-tail", alice.tokens + sim.tokens(1)))


@reaches("hit on a live request", "decode")
@case("PART-3", "KV-2", needs=PARTIAL, block=WIDE_BLOCKS, copy=False)
def busy_block_is_not_copied(sim: Sim) -> None:
    alice = sim.prefill("alice", sim.tokens(blocks=2))
    bob = sim.prefill("bob", alice.tokens[: sim.block + 2] + sim.tokens(2))
    if sim.meets(Premise.COMPUTED_ONCE):
        sim.expect_hit("PART-3", bob, 0, sim.block)
    sim.decode(alice, bob)


@reaches("partial hit")
@case("PART-3", "KV-1", needs=PARTIAL, block=WIDE_BLOCKS, extra=[0, -1], copy=False)
def idle_block_is_taken_over(sim: Sim, extra: int) -> None:
    alice = sim.prefill("alice", sim.tokens(extra, blocks=2))
    pages = sim.driver.pages(alice)
    sim.finish(alice)
    bob = sim.prefill("bob", alice.tokens[: sim.block + 2] + sim.tokens(1))
    settings = sim.driver.settings
    is_idle = sim.meets(Premise.COMPUTED_ONCE, Premise.NO_CONNECTOR)
    if settings.partial and is_idle and sim.meets(Premise.NO_EVICTION, Premise.FULL_ATTENTION):
        sim.expect_hit("PART-3", bob, sim.block + 2)
        # A minimum snapshot caches a copy of the tail, and a tier gives a page another place.
        if bob.hit == sim.block + 2 and not (settings.min_snapshot or sim.config.has_tiers):
            sim.expect_equal("PART-3", "bob's table", sim.driver.pages(bob), pages)
    sim.serve("alice-again", alice.tokens + sim.tokens(1))


@reaches("partial hit")
@case("KV-1", "KV-2", "PAGE-3", needs=PARTIAL, block=WIDE_BLOCKS, policy=POLICIES, copy=False)
def takeover_leaves_no_stale_continuation(sim: Sim) -> None:
    prompt = sim.serve("alice", sim.tokens(2, blocks=3)).tokens
    for cut in (sim.block + 2, 3 * sim.block + 1):
        rivals = [sim.admit(f"{name}-{cut}", prompt[:cut] + sim.tokens(2)) for name in "ab"]
        sim.advance(*rivals)
        sim.visit(f"visitor-{cut}", prompt + sim.tokens(1))
        # Without copies, a stale entry can be hit only once its page is idle.
        sim.finish(*rivals)
        sim.serve(f"alice-{cut}", prompt + sim.tokens(1))
