"""Pages that are on disk as well as in a faster tier."""

from functools import partial
from typing import Any

from kvconform.cases.registry import case, reaches
from kvconform.ops.requests import Reset, Suspend
from kvconform.protocol import Capability
from kvconform.sim.sim import Sim

copy_case = partial(case, needs=[Capability.REUSE], pages=6)
WRITING_THROUGH: dict[str, Any] = {"write_through": True, "host": 8}


def _cached_on_disk(sim: Sim) -> int:
    usages = zip(sim.driver.layout.pools, sim.driver.usage(), strict=True)
    return sum(usage.cached for pool, usage in usages if pool.tier == "disk")


def _pages_taken(sim: Sim) -> int:
    return sum(usage.in_use + usage.cached for usage in sim.driver.usage())


def _expect_at_least(sim: Sim, what: str, found: int, least: int) -> None:
    sim.expect("RETAIN-7", found >= least, what, expected=f"{least} or more", found=found)


def _push_down(sim: Sim, name: str) -> None:
    """New prompts take the place of all that is on the device and on the host."""
    for number in range(4):
        sim.serve(f"{name}-{number}", sim.tokens(blocks=4))


@reaches("hit from a lower tier")
@copy_case("RETAIN-7", "KV-1", **WRITING_THROUGH, disk=64, block=[4, 32], edge=[0, 1])
def page_that_goes_to_the_host_is_copied_to_disk(sim: Sim, edge: int) -> None:
    prompt = sim.serve("alice", sim.tokens(edge, blocks=3)).tokens
    sim.overwrite_idle_memory()
    _expect_at_least(sim, "too few pages have been copied to disk", _cached_on_disk(sim), 3)
    _push_down(sim, "other")
    with sim.blame("RETAIN-7", "REUSE-3", "PART-1"):
        sim.decode(sim.prefill("bob", prompt + sim.tokens(1)))


@reaches("hit from a lower tier")
@copy_case("RETAIN-7", "KV-1", keep_copy=True, disk=64, shape=["llama", "gemma", "mamba-hybrid"])
def restored_page_keeps_its_place_on_disk(sim: Sim) -> None:
    prompt = sim.serve("alice", sim.tokens(blocks=3)).tokens
    for turn in range(2):
        _push_down(sim, f"other-{turn}")
        sim.overwrite_idle_memory()
        before = _pages_taken(sim)
        with sim.blame("RETAIN-7", "REUSE-3", "HYB-2", "SNAP-2"):
            bob = sim.prefill(f"bob-{turn}", prompt + sim.tokens(1))
        what = "the tiers hold too few pages for three copies and a new block"
        _expect_at_least(sim, what, _pages_taken(sim), before + 4)
        sim.finish(bob)


@reaches("hit from a lower tier")
@copy_case("RETAIN-7", "KV-1", keep_copy=True, disk=64, partial=True, copy=False)
@copy_case("RETAIN-7", "KV-1", **WRITING_THROUGH, disk=[64], partial=True, copy=False)
def block_with_a_copy_is_taken_over(sim: Sim) -> None:
    """Bob takes over a page that has a copy on disk, and writes other tokens into it. The page then
    goes to disk again."""
    alice = sim.serve("alice", sim.tokens(blocks=2))
    sim.overwrite_idle_memory()
    prompt = alice.tokens[:-2] + sim.tokens(2)
    sim.serve("bob", prompt)
    _push_down(sim, "other")
    sim.decode(sim.prefill("carol", prompt + sim.tokens(1)))


@reaches("suspension")
@copy_case(
    "RETAIN-7", "KV-1", needs=[Capability.REUSE, Capability.SUSPEND], keep_copy=True, disk=64
)
def request_writes_between_two_suspensions(sim: Sim) -> None:
    """The copy of alice's last block that a suspension left on disk lacks her newest token."""
    alice = sim.prefill("alice", sim.tokens(1, blocks=2))
    for _ in range(3):
        sim.do(Suspend("alice"))
        sim.overwrite_idle_memory()
        sim.decode(alice)


@reaches("reset")
@copy_case(
    "RETAIN-7",
    needs=[Capability.REUSE, Capability.RESET],
    **WRITING_THROUGH,
    disk=64,
    keep_copy=True,
)
def reset_drops_the_copies(sim: Sim) -> None:
    prompt = sim.serve("alice", sim.tokens(blocks=3)).tokens
    _push_down(sim, "other")
    sim.serve("bob", prompt + sim.tokens(1))
    sim.do(Reset())
    sim.expect_equal("RETAIN-7", "the count of cached pages on disk", _cached_on_disk(sim), 0)


@reaches("hit from a lower tier")
@copy_case("RETAIN-8", keep_copy=True, protected=0.0, disk=10, traits={"eviction": "lru"})
def unprotected_copies_make_room_first(sim: Sim) -> None:
    """All distinct blocks fit in the two tiers, but not with the copies of bob's as well."""
    oldest, restored = (sim.serve(f"r{n}", sim.tokens(blocks=3)).tokens for n in range(2))
    sim.serve("alice", sim.tokens(blocks=6))
    sim.prefill("bob", restored + sim.tokens(1))
    sim.serve("carol", sim.tokens(blocks=2))
    sim.abort_all()
    with sim.blame("RETAIN-8", "REUSE-3"):
        hit = sim.visit("dave", oldest + sim.tokens(1))
    sim.expect_equal("RETAIN-8", "the hit on a prompt that is only on disk", hit, len(oldest))
