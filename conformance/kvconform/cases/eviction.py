"""The order of eviction, for managers that declare one."""

from bisect import bisect_left
from functools import partial

from kvconform.cases.registry import BLOCKS, EDGES, WIDE_BLOCKS, case, reaches
from kvconform.protocol import Capability
from kvconform.sim.presets import POLICIES
from kvconform.sim.sim import Sim

BY_AGE = {"eviction": ("lru", "leaf_lru")}
_ANY_KNOWN_ORDER = {"eviction": ("lru", "leaf_lru", "by_use")}

lru_case = partial(case, needs=[Capability.REUSE], traits=BY_AGE, pages=16)
use_case = partial(lru_case, traits=_ANY_KNOWN_ORDER, uneven=True)
tail_case = partial(lru_case, traits={"eviction": "lru"})


def expect_kept(sim: Sim, clause: str, name: str, prompt: list[int], blocks: int) -> None:
    hit = sim.visit(name, prompt + sim.tokens(1))
    sim.expect(
        clause,
        sim.required_hit(blocks * sim.block) <= hit <= blocks * sim.block,
        f"{name} finds that the wrong blocks of its prefix were evicted",
        expected=f"a hit of {blocks * sim.block} of its {len(prompt)} tokens",
        found=f"a hit of {hit}",
    )


@reaches("hit after eviction")
@lru_case("EVICT-1", block=BLOCKS, policy=POLICIES)
def oldest_release_goes_first(sim: Sim) -> None:
    first, second = (sim.prefill(name, sim.tokens(blocks=3)) for name in ("first", "second"))
    sim.finish(second, first)
    sim.leave_room_for(3)
    expect_kept(sim, "EVICT-1", "released-last", first.tokens, 3)


@reaches("hit after eviction")
@lru_case("EVICT-1", block=BLOCKS)
@lru_case("EVICT-1", block=[4], earlier_hits=[100])
def hit_renews_a_prefix(sim: Sim, earlier_hits: int = 0) -> None:
    """Many hits without an eviction make a lazily kept queue compact itself."""
    popular, other = (sim.serve(name, sim.tokens(blocks=3)).tokens for name in ("popular", "other"))
    for number in range(earlier_hits):
        sim.visit(f"visitor-{number}", popular + sim.tokens(1))
    sim.serve("fan", popular + sim.tokens(blocks=1))
    sim.leave_room_for(4)
    expect_kept(sim, "EVICT-1", "renewed", popular, 3)
    expect_kept(sim, "EVICT-1", "not-renewed", other, 0)


@reaches("hit after eviction")
@lru_case("EVICT-1", needs=[Capability.REUSE, Capability.POLICIES], shape=["window-only", "gemma"])
@lru_case("EVICT-1", shape=["llama"])
def hit_renews_only_the_blocks_that_it_matches(sim: Sim) -> None:
    older, newer = (sim.serve(name, sim.tokens(blocks=2)).tokens for name in ("older", "newer"))
    sim.serve("fan", older[: sim.block] + sim.tokens(blocks=1))
    sim.leave_room_for(4)
    expect_kept(sim, "EVICT-1", "newer-again", newer, 2)


@reaches("eviction")
@use_case("EVICT-1", shape=["gemma", "one-window"], pages=14)
@use_case("EVICT-1", shape=["mamba-hybrid"], snapshots="aligned", chunk="block", pages=90)
def what_a_hit_passes_over_goes_first(sim: Sim) -> None:
    """A hit must renew only the part of an old prompt that it uses.

    The request `fan` forks off the old prompt, or resumes from its last state. Unrelated prompts
    then come until a newer prompt loses its hit. By then the rest of the old prompt, or its first
    state, has to be gone.
    """
    has_state, two_blocks = sim.config.has_state, 2 * sim.block
    old, newer = sim.tokens(blocks=4 if has_state else 2), sim.tokens(two_blocks)
    fan = (old if has_state else old[: sim.block]) + sim.tokens(blocks=1)

    def is_hit(prompt: list[int], strangers: int) -> bool:
        with sim.sibling() as other:
            for name, tokens in ("old", old), ("newer", newer), ("fan", fan):
                other.serve(name, tokens)
            for number in range(strangers):
                other.serve(f"stranger-{number}", sim.tokens(two_blocks))
            # The fan has rightly renewed the old prompt's attention blocks. If their own pool is
            # full, that alone may have cost the newer prompt its hit.
            groups, usages = other.driver.layout.groups, other.driver.usage()
            attention_pool = next(
                g.pool for g, r in zip(groups, other.driver.rules, strict=True) if r.keeps_all
            )
            is_own = sum(group.pool == attention_pool for group in groups) == 1
            is_full = usages[attention_pool].free < 2 + sim.spare_pages
            is_in_doubt = has_state and prompt is not newer and is_own and is_full
            return other.visit("again", prompt + sim.tokens(1)) >= two_blocks and not is_in_doubt

    counts = range(sim.config.setting("max_tokens") // sim.block)
    count = bisect_left(counts, True, key=lambda n: not is_hit(newer, n))
    if count in (0, len(counts)):
        return  # The newer prompt is never hit, or never evicted.
    message = f"after {count} strangers, a prompt is evicted while an older one's unused part stays"
    sim.expect("EVICT-1", not is_hit(old[:two_blocks], count), message)


@reaches("hit after eviction")
@tail_case("EVICT-2", block=BLOCKS, chunk=["block", "whole"], kept=[1, 4])
def prefix_shrinks_from_its_tail(sim: Sim, kept: int) -> None:
    prompt = sim.serve("alice", sim.tokens(blocks=5)).tokens
    sim.leave_room_for(kept)
    expect_kept(sim, "EVICT-2", "alice-again", prompt, kept)


@reaches("eviction")
@lru_case("EVICT-2", block=[4, 16], traits=_ANY_KNOWN_ORDER)
def blocks_that_outlast_an_eviction_are_hit(sim: Sim) -> None:
    """However much of a prefix goes at once, what stays cached is its head."""
    prompt = sim.serve("alice", sim.tokens(blocks=5)).tokens
    filler = sim.take_all_but(3)
    left = sim.driver.usage()[0].cached
    sim.abort(filler)
    hit = sim.visit("alice-again", prompt + sim.tokens(1))
    sim.expect(
        "EVICT-2",
        hit >= sim.required_hit(left * sim.block),
        f"{left} pages of alice's prompt are still cached, and they are not its first blocks",
        expected=f"a hit of {left * sim.block}",
        found=f"a hit of {hit}",
    )


@reaches("hit after eviction")
@tail_case("EVICT-2", block=BLOCKS)
def shared_stem_outlasts_its_branches(sim: Sim) -> None:
    stem = sim.tokens(blocks=2)
    for name in ("alice", "bob", "carol"):
        sim.serve(name, stem + sim.tokens(blocks=2))
    sim.leave_room_for(2)
    expect_kept(sim, "EVICT-2", "stem", stem, 2)


@reaches("hit after eviction")
@lru_case("EVICT-1", "REUSE-3", block=[1, 16])
def branches_fork_again_after_their_uncle_is_evicted(sim: Sim) -> None:
    """A compressed tree joins the nodes around the gap, and must keep what hangs below them."""
    stem = sim.tokens(blocks=1)
    sim.serve("uncle", stem + sim.tokens(blocks=1))
    trunk = stem + sim.tokens(blocks=1)
    branches = [sim.serve(name, trunk + sim.tokens(blocks=2)).tokens for name in ("alice", "bob")]
    sim.leave_room_for(6)
    expect_kept(sim, "EVICT-1", "alice-again", branches[0], 4)
    fork = sim.prefill("fork", branches[0][: 3 * sim.block] + sim.tokens(blocks=2))
    sim.serve("fork-again", fork.tokens + sim.tokens(1))


@reaches("hit after eviction")
@lru_case("EVICT-3", block=WIDE_BLOCKS, partial=False)
def pages_with_nothing_reusable_go_first(sim: Sim) -> None:
    """Each request computes the same partial block, of which at most one copy is worth keeping."""
    prompt, short = sim.serve("alice", sim.tokens(blocks=3)).tokens, sim.tokens(2)
    for index in range(2 * sim.pool_blocks):
        sim.serve(f"short-{index}", short)
    with sim.blame("EVICT-3", "REUSE-3"):
        expect_kept(sim, "EVICT-3", "alice-again", prompt, 3)


@reaches("hit past a window", "hit after eviction")
@lru_case(
    "EVICT-1",
    needs=[Capability.REUSE, Capability.POLICIES],
    shape=["window-only", "two-windows"],
    chunk=["block", "whole"],
)
def last_window_outlasts_the_older_ones(sim: Sim) -> None:
    """Both shapes read three blocks at most, and nothing that lies before them."""
    alice = sim.prefill("alice", sim.tokens(blocks=8))
    sim.decode(alice)
    sim.finish(alice)
    sim.leave_room_for(4)
    expect_kept(sim, "EVICT-1", "next-turn", alice.tokens[:-1], 8)


@reaches("hit from a lower tier", "eviction")
@tail_case("TIER-3", host=[2], chunk=["block", "whole"], pages=8)
def prefix_shrinks_from_its_tail_across_tiers(sim: Sim) -> None:
    prompt = sim.serve("alice", sim.tokens(blocks=5)).tokens
    sim.leave_room_for(1)
    hit = sim.visit("alice-again", prompt + sim.tokens(1))
    message = "the device and the host have room for three blocks, and keep others than the first"
    sim.expect("TIER-3", hit >= 3 * sim.block, message, expected=3 * sim.block, found=hit)


@reaches("hit after eviction")
@tail_case("EVICT-2", "REUSE-3", block=[1, 4], edge=[0, 1])
def newest_prefixes_outlive_every_eviction(sim: Sim, edge: int) -> None:
    """The pool turns over twice. The last two prompts take less than half of it."""
    count = sim.pool_blocks
    prompts = [sim.serve(f"r{n}", sim.tokens(edge, blocks=2)).tokens for n in range(count)]
    hit = sim.visit("again", prompts[-2] + sim.tokens(2))
    least = sim.required_hit(2 * sim.block)
    message = "the prompt before the last is evicted, while the pool has room for many"
    sim.expect("REUSE-3", hit >= least, message, expected=f"a hit of {least}", found=hit)


@reaches("hit after eviction")
@case("REUSE-3", "PART-1", needs=[Capability.REUSE], edge=EDGES, pages=8)
def full_pool_serves_the_prompt_that_has_just_ended(sim: Sim, edge: int) -> None:
    """Nothing is allocated between a prompt and its repeat, so the hit is required under any order
    of eviction."""
    for number in range(sim.pool_blocks):
        prompt = sim.serve(f"r{number}", sim.tokens(edge, blocks=2)).tokens
        sim.serve(f"again-{number}", prompt + sim.tokens(2))


@reaches("eviction")
@case("EVICT-4", needs=[Capability.REUSE], traits={"eviction": "unspecified"}, pages=8)
def one_new_block_costs_one_cached_block(sim: Sim) -> None:
    """Each prompt is one block, so that no page has to leave with another."""
    for number in range(2 * sim.pool_blocks):
        before = sim.driver.usage()[0].cached
        sim.serve(f"r{number}", sim.tokens(blocks=1))
        after, least = sim.driver.usage()[0].cached, before - 1 - sim.spare_pages
        message = "a prompt of one block has emptied much of the cache"
        sim.expect("EVICT-4", after >= least, message, expected=f"{least} pages", found=after)


@reaches("eviction", "hit from a lower tier")
@tail_case("TIER-3", host=[4], pages=4)
def full_tier_refills_the_page_that_a_hit_has_emptied(sim: Sim) -> None:
    """Each prompt is one block, so that no page has to leave with another."""
    pools = sim.driver.layout.pools
    on_host = sum(pool.pages for pool in pools if pool.tier == "host")
    count = 2 * (sim.driver.room + on_host)
    prompts = [sim.serve(f"r{n}", sim.tokens(blocks=1)).tokens for n in range(count)]
    sim.serve("again", prompts[-sim.driver.room - 1] + sim.tokens(1))
    for number in range(3):
        sim.serve(f"later-{number}", sim.tokens(blocks=1))
    usages = zip(pools, sim.driver.usage(), strict=True)
    free = sum(usage.free for pool, usage in usages if pool.tier == "host")
    message = "the host drops cached pages while others of its pages stay free"
    most = sim.spare_pages
    sim.expect("TIER-3", free <= most, message, expected=f"at most {most} free", found=free)


@reaches("hit after eviction")
@case("REUSE-7", "REUSE-3", needs=[Capability.REUSE, Capability.CACHED_PAGES], edge=EDGES, pages=8)
def hits_follow_the_list_as_the_pool_turns_over(sim: Sim, edge: int) -> None:
    """After each new prompt, all earlier ones are looked up. Some are wholly or partly evicted."""
    prompts: list[list[int]] = []
    for number in range(6):
        prompts.append(sim.serve(f"r{number}", sim.tokens(edge, blocks=2)).tokens)
        for earlier, prompt in reversed([*enumerate(prompts)]):
            sim.abort(sim.prefill(f"visitor-{number}-{earlier}", prompt + sim.tokens(1)))
