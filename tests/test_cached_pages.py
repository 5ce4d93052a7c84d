"""Hits are judged on the manager's own list of cached pages, and a failure says what it showed."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from kvconform.catalog import catalog, load_case
from kvconform.driver.config import Subject
from kvconform.faults import FAULTS, VARIANTS
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import PLAIN, WITH_TENSORS
from kvconform.protocol import CachedPage, Capability, Copy
from kvconform.runner import run_case

CASES = {case.id: case for case in catalog()}
FULL_POOL = "full_pool_serves_what_it_has_not_evicted[shape=llama,edge=-1,policy=all_reusable]"
FULL_TIERS = "full_tiers_serve_what_they_have_not_dropped[host=4,disk=0,edge=0]"


def run(implementation, case, *, lists_pages=True):
    declared = implementation.declare({})
    lacking = set() if lists_pages else {Capability.CACHED_PAGES}
    declared = replace(declared, capabilities=set(declared.capabilities) - lacking)
    return run_case(
        CASES[case] if isinstance(case, str) else case, Subject(implementation, declared)
    )


@pytest.mark.parametrize(
    ("fault", "case", "cause"),
    [
        ("partial-hits-end-with-the-first-eviction", FULL_POOL, "the lookup missed them"),
        ("snapshots-end-with-the-first-eviction", None, "was committed, and was not on the list"),
        ("every-allocation-empties-the-cache", FULL_POOL, "its room was not needed"),
        ("emptied-host-page-queues-last", FULL_TIERS, "its room was not needed"),
    ],
    ids=["lookup", "entry", "exit", "exit from a lower tier"],
)
def test_a_lost_hit_names_the_rule_that_was_broken(fault, case, cause):
    result = run(FAULTS[fault], case or FAULTS[fault].case)
    assert result.outcome == "failed"
    assert cause in result.findings[0].details["cached_pages"]


def test_a_list_makes_hits_after_an_eviction_exact():
    def hits(lists_pages):
        cases = [FULL_POOL, FULL_TIERS]
        return sum((Counter(run(PLAIN, c, lists_pages=lists_pages).hits) for c in cases), Counter())

    with_list, without = hits(lists_pages=True), hits(lists_pages=False)
    assert with_list["exact_after_eviction"] == with_list["judged_after_eviction"] > 0
    assert without["exact_after_eviction"] < without["judged_after_eviction"]


class ForgetsHitsInABatch(VARIANTS["looks-up-when-scheduled"].manager):
    """In a full pool, a request that is scheduled beside another is given no hit."""

    def reserve(self, wanted):
        self.is_batch = len(wanted) > 1 and not self.groups[0].pool.device.free
        return super().reserve(wanted)

    def look_up(self, request):
        branch = super().look_up(request)
        if self.is_batch:
            self.start_from(request, 0, self.indexed(request, 0))
        return branch

    def commit(self, request, end, *, copy_tail):
        """Nor does it commit, so the page that it has missed stays where it was."""
        if not self.is_batch:
            super().commit(request, end, copy_tail=copy_tail)


def test_a_hit_that_is_told_in_a_batch_is_judged_by_the_next_list(project):
    def serve(name, first):
        tokens = list(range(first, first + 4))
        yield {"op": "admit", "request": name, "tokens": tokens}
        yield from ({"op": op, "request": name} for op in ("prefill", "finish"))

    steps = [step for n in range(8) for step in serve(f"r{n}", 10 * n)]
    steps += [
        {"op": "admit", "request": "stranger", "tokens": [900]},
        {"op": "admit", "request": "again", "tokens": [70, 71, 72, 73, 5]},
        {"op": "step", "wanted": {"stranger": 1, "again": 5}},
    ]
    settings = {"kv_cache_config": {"tokens_per_block": 4, "max_tokens": 32}}
    case = load_case(project.folder / project.scenario(llm_args=settings, steps=steps))
    sound = VARIANTS["looks-up-when-scheduled"]
    assert run(sound, case).outcome == "passed"
    result = run(replace(sound, manager=ForgetsHitsInABatch), case)
    assert result.findings[0].details["expected"] == "a hit of at least 4"


@pytest.mark.parametrize("lists_pages", [True, False])
def test_a_reply_that_equals_an_evicted_block_is_not_taken_for_a_cached_copy(lists_pages):
    case = load_case(Path(__file__).parent / "corners/generated-twin-is-not-cached.json")
    assert run(VARIANTS["like-upstream"], case, lists_pages=lists_pages).outcome == "passed"


@pytest.mark.parametrize(
    "page", [CachedPage(1, 0, 4), CachedPage(0, 10**6, 4), CachedPage(0, 0, 4, pool=1), (0, 0, 4)]
)
def test_a_malformed_list_fails_its_call(page):
    manager = type("Manager", (Hooked,), {"cached_pages": lambda self: [page]})
    (finding,) = run(replace(PLAIN, manager=manager), FULL_POOL).findings
    assert (finding.clause, finding.message) == ("CALL-2", "cached_pages gave a malformed answer")


def test_an_owner_of_tensors_is_asked_to_read_its_lower_tiers():
    assert run(WITH_TENSORS, FULL_TIERS).outcome == "passed"
    manager = type("Manager", (Hooked,), {"read_tier": None})
    result = run(replace(WITH_TENSORS, manager=manager), FULL_TIERS)
    assert result.outcome == "error"
    assert "no method `read_tier`" in result.reason


def test_a_page_is_traced_back_through_the_copies_that_have_yet_to_run():
    copies = [Copy(0, 8, 4, pool=1, target_pool=0), Copy(8, 16, 4), Copy(20, 8, 4)]
    assert CachedPage(0, 16, 3).before(copies) == CachedPage(0, 0, 3, pool=1)
    assert CachedPage(0, 8, 3).before(copies) == CachedPage(0, 20, 3)
    assert CachedPage(0, 12, 3).before(copies) == CachedPage(0, 12, 3)
