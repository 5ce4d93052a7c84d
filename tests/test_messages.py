"""A finding leads to its cause."""

import re
from dataclasses import replace
from functools import partial

import pytest

from kvconform import protocol
from kvconform.catalog import catalog
from kvconform.diagnose.reproduction import run_and_reproduce
from kvconform.driver.config import Subject
from kvconform.faults import FAULTS, VARIANTS, Variant
from kvconform.runner import run_case

CASES = {case.id: case for case in catalog()}


def failure(implementation, case_id, **traits):
    subject = Subject(implementation, implementation.declare({}), traits=traits)
    result = run_and_reproduce(CASES[case_id], partial(run_case, subject=subject), seed=0)
    assert result.outcome == "failed"
    return result


def details_of(name):
    return failure(FAULTS[name], FAULTS[name].case).findings[0].details


def test_a_leak_names_its_page_and_the_last_holder():
    assert re.fullmatch(
        r"page \d+ of pool 0, last held by bob in step \d+",
        details_of("abort-in-prefill-leaks")["lost"],
    )


def test_a_missed_hit_says_who_committed_the_tokens_and_when():
    assert details_of("never-hits")["committed"] == "by alice, after step 3"


def test_a_hit_across_scopes_names_the_scope_of_each_request():
    finding = failure(FAULTS["K1"], FAULTS["K1"].case).findings[0]
    assert "whose scope is Scope(" in finding.message
    assert finding.details["its scope"].startswith("Scope(")


def test_an_empty_grant_for_a_fully_cached_prompt_cites_the_reuse_clause():
    class SkipsCachedPrompts(VARIANTS["looks-up-when-scheduled"].manager):
        def reserve(self, wanted):
            for name, request in self._queued.items():
                if self.probe(request.scope, request.tokens, ()) == (end := len(request.tokens)):
                    return protocol.Reservation({name: range(end, end)})
            return super().reserve(wanted)

    case = "last_prompt_token_is_computed[block=4,blocks=1,edge=0]"
    assert failure(Variant("skips", SkipsCachedPrompts), case).findings[0].clause == "REUSE-2"


def test_a_shrunk_scenario_holds_the_request_that_its_message_blames():
    """Here that is the filler with which every case ends."""
    fault = FAULTS["merge-takes-no-reference"]
    run = partial(run_case, subject=Subject(fault, fault.declare({})))
    result = run_and_reproduce(replace(CASES[fault.case], is_random=True), run, seed=0)
    writer = re.search(r"written by (filler-\d+) in step", result.findings[0].details["found"])[1]
    assert any(writer in step.get("wanted", ()) for step in result.scenario["steps"])


@pytest.mark.parametrize(
    ("variant", "declared", "case", "hint"),
    [
        (
            "publishes-after-prefill",
            {"publishes": "computed"},
            "admitted_prompt_is_not_yet_reusable[block=4,edge=0]",
            'publishes="prefilled"',
        ),
        (
            "recomputes-in-place",
            {"recomputes_in_place": False},
            "last_prompt_token_is_computed[block=4,blocks=1,edge=0]",
            "recomputes_in_place=True",
        ),
        (
            "evicts-leaves",
            {"eviction": "lru"},
            "prefix_shrinks_from_its_tail[block=4,chunk=whole,kept=4]",
            'eviction="leaf_lru"',
        ),
        (
            "like-upstream",
            {"quirks": ()},
            "partial_hit_is_withdrawn_before_it_runs[block=4]",
            'quirks=("copy_counts_at_once",)',
        ),
    ],
)
def test_a_failure_names_the_declaration_that_avoids_it(variant, declared, case, hint):
    details = failure(VARIANTS[variant], case, **declared).findings[0].details
    assert details["declaring"].startswith(f"{hint} avoids this failure")


def test_no_declaration_is_offered_for_wrong_contents():
    assert "declaring" not in details_of("C1")
