"""Every clause and every story fails on some fault, and valid variants pass."""

from dataclasses import replace
from functools import cache

import pytest

from kvconform import load_implementation
from kvconform.catalog import catalog
from kvconform.driver.config import Subject
from kvconform.driver.connector import ScriptedConnector
from kvconform.faults import FAULTS, VARIANTS
from kvconform.protocol import Capability
from kvconform.runner import run_case
from kvconform.spec import CLAUSES
from kvconform.spec.clause import MANAGER_PROFILES

CASES = {case.id: case for case in catalog()}

GOLDEN = {
    "s01-all-reusable-commits-each-chunk": ("chunks-wait-for-the-last", "POLICY-1"),
    "s02-per-request-delays-commit": ("policy-is-ignored", "POLICY-2"),
    "s03-final-chunk-after-a-hit": ("tail-is-not-committed", "POLICY-3"),
    "s03-partial-final-chunk": ("tail-is-not-committed", "POLICY-3"),
    "s05-per-conversation-delays-commit": ("policy-is-ignored", "POLICY-2"),
    "s06-no-conversation-id": ("policy-is-ignored", "POLICY-2"),
    "s07-cancelled-turn": ("cancelled-turn-stays-active", "CONV-4"),
    "s08-per-request-keeps-it": ("per-request-tracks-turns", "HYB-2"),
    "s08-previous-turn-is-dropped": ("one-turn-too-many-is-kept", "CONV-3"),
    "s09-two-turns-are-retained": ("only-one-turn-is-kept", "CONV-2"),
    "s10-overlapping-request": ("overlap-is-silent", "CONV-4"),
    "s11-recurrent-turns-are-retained": ("only-one-turn-is-kept", "CONV-2"),
    "s12-one-point-in-mid-prefill": ("offsets-are-ignored", "SNAP-2"),
    "s12-per-conversation-has-no-interval": ("conversations-keep-the-interval", "SNAP-2"),
    "s12-periodic-points": ("interval-is-ignored", "SNAP-2"),
    "s13-minimum-snapshot-of-a-window": ("snapshot-keeps-every-window", "SNAP-1"),
    "s16-scopes-isolate-reuse": ("K1", "SCOPE-1"),
    "s20-two-snapshots-in-one-block": ("offsets-are-ignored", "SNAP-2"),
    "s21-partial-snapshot-off": ("partial-switch-is-ignored", "PART-2"),
    "s21-partial-snapshot-on": ("partial-hit-is-rounded-down", "SNAP-2"),
    "s22-prefill-only": ("prefill-only-is-not-committed", "SNAP-2"),
    "s24-context-and-generation-without-reuse": ("generation-counts-as-a-miss", "STAT-1"),
    "s24-context-and-generation": ("generation-counts-as-a-miss", "STAT-1"),
    "s25-reverted-allocations": ("revert-keeps-its-counts", "STAT-2"),
    "s26-partial-reuse-after-12-tokens": ("partial-hit-counts-as-whole", "STAT-1"),
    "s26-partial-reuse-after-9-tokens": ("partial-hit-counts-as-whole", "STAT-1"),
    "s27-stale-blocks-are-not-counted": ("stale-blocks-count-as-reused", "STAT-1"),
    "s28-no-external-matches": ("connector-stops-growth", "PAGE-1"),
    "s28-parity-baseline": ("table-stops-in-decode", "PAGE-1"),
    "s28-parity-with-connector": ("connector-stops-growth", "PAGE-1"),
    "s28-with-external-matches": ("connector-stops-growth", "PAGE-1"),
}
"""For each golden scenario, a fault and the clause under which the scenario finds it."""

ALSO_CAUGHT_BY = {
    "full_tiers_serve_what_they_have_not_dropped[host=4,disk=0,edge=0]": (
        "emptied-host-page-queues-last"
    ),
    "compressed_layer_works_alone[shape=compressed-only,chunk=short]": "table-stops-in-decode",
    "partial_reuse_follows_its_switch[partial=off]": "partial-switch-is-ignored",
    "prefill_only_prompt_is_reusable[edge=1]": "prefill-only-is-not-committed",
    "steps_of_one_request_are_counted[chunk=short]": "generation-counts-as-a-miss",
    "neighbours_grow_through_blocks_of_every_size[shape=uncached-window,block=4,chunk=whole]": (
        "table-stops-in-decode"
    ),
    "groups_lose_their_blocks_at_different_times[shape=uncached-window,taken=5]": (
        "uncached-group-is-looked-up"
    ),
    **dict.fromkeys(
        [
            "next_turn_may_not_go_on_with_the_sampled_token[shape=eagle,edge=1,same_token=off]",
            "draft_layers_are_rewound_with_the_target[shape=eagle,accepted=0]",
            "feature_walks[about=draft_cache]",
        ],
        "draft-layers-are-keyed-as-the-targets",
    ),
    "feature_walks[about=drop_extended_turns]": "extended-turns-are-kept",
    "feature_walks[about=window_branch_snapshots]": "fork-is-not-committed",
    "feature_walks[about=offload_priority]": "victims-are-dropped",
    "feature_walks[about=retention_ranges]": "expired-page-is-dropped",
    "feature_walks[about=disk_copies]": "copy-is-never-written",
    "reset_drops_the_copies": "copy-outlives-its-block",
}
"""Cases that no fault names, each with a fault that it catches."""

PUBLIC_REPORTS = 164
"""How many faults restate a public bug report."""

ADVISORIES = {
    "evicts-at-random": {"CONV-6", "EVICT-4"},
    "like-newer-upstream": {"CONV-6", "PAGE-5", "SNAP-4"},
    "like-newer-upstream-queued": {"CONV-6", "PAGE-5", "SNAP-4"},
    "like-upstream": {"CONV-6", "CONV-8", "PAGE-5", "SNAP-4"},
    "like-upstream-queued": {"CONV-6", "CONV-8", "PAGE-5", "SNAP-4"},
}
"""The SHOULD clauses that each valid variant misses."""


WITHOUT_A_LIST = {
    "preemption-drops-the-scope": "KV-1",
    "state-inside-a-block-is-indexed-as-its-end": "HYB-1",
}
"""Faults that are found under another clause if the manager lists no cached pages."""

TOO_SLOW = {"keys-have-32-bits"}
"""Faults whose cases only `--thorough` has. `nox -s faults` runs them."""


def run(implementation, case, *, lists_pages=True):
    declared = implementation.declare({})
    if not lists_pages:
        capabilities = set(declared.capabilities) - {Capability.CACHED_PAGES}
        declared = replace(declared, capabilities=capabilities)
    return run_case(case, Subject(implementation, declared, {}))


@cache
def base_outcome(base, case_id, lists_pages):
    return run(base, CASES[case_id], lists_pages=lists_pages).outcome


def script_of(case_id):
    """The story of a case, or the scenario of a golden one."""
    return case_id if case_id.startswith("golden[") else case_id.partition("[")[0]


def assert_caught(fault, case_id, clause, *, lists_pages=True):
    assert base_outcome(fault.base, case_id, lists_pages) == "passed"
    result = run(fault, CASES[case_id], lists_pages=lists_pages)
    assert result.outcome == ("failed" if CLAUSES[clause].level == "MUST" else "advisory"), result
    assert [finding.clause for finding in result.findings] == [clause], result


@pytest.mark.parametrize("name", [name for name in FAULTS if name not in TOO_SLOW])
def test_fault_is_caught_by_a_case_that_its_base_passes(name):
    """The case runs with a list of cached pages and without one. A long case runs only without."""
    fault = FAULTS[name]
    case = CASES[fault.case]
    if case.timeout_factor == 1:
        assert_caught(fault, case.id, fault.clause)
    if Capability.CACHED_PAGES not in case.needs:
        assert_caught(fault, case.id, WITHOUT_A_LIST.get(name, fault.clause), lists_pages=False)


@pytest.mark.parametrize("scenario", GOLDEN)
def test_golden_scenario_catches_a_fault(scenario):
    name, clause = GOLDEN[scenario]
    assert_caught(FAULTS[name], f"golden[{scenario}]", clause)


@pytest.mark.parametrize("case_id", ALSO_CAUGHT_BY)
def test_case_that_no_fault_names_catches_a_fault(case_id):
    assert base_outcome(VARIANTS["unbroken"], case_id, lists_pages=True) == "passed"
    assert run(FAULTS[ALSO_CAUGHT_BY[case_id]], CASES[case_id]).outcome == "failed"


def test_transfers_must_end_under_conditions_too():
    case = "under_conditions[cancel_in_mid_prefill,row=9]"
    assert_caught(FAULTS["idle-manager-stops-polling"], case, "CONN-7")


def test_every_fault_names_a_case_of_the_default_run():
    assert {fault.id for fault in FAULTS.values() if CASES[fault.case].is_thorough} == TOO_SLOW


def test_every_clause_is_broken_by_a_fault():
    of_managers = {clause.id for clause in CLAUSES.values() if clause.profile in MANAGER_PROFILES}
    assert of_managers - {fault.clause for fault in FAULTS.values()} == set()


def test_each_public_report_is_caught_on_a_must():
    levels = [CLAUSES[fault.clause].level for fault in FAULTS.values() if fault.source]
    assert levels == ["MUST"] * PUBLIC_REPORTS


def test_every_script_catches_a_fault():
    catching = [*(fault.case for fault in FAULTS.values()), *(f"golden[{s}]" for s in GOLDEN)]
    catching += ALSO_CAUGHT_BY
    assert set(map(script_of, CASES)) - set(map(script_of, catching)) == set()


@pytest.mark.parametrize("name", FAULTS)
def test_fault_loads_by_name_and_declares_what_its_base_does(name, tmp_path):
    fault = load_implementation(f"kvconform.faults:{name}")
    assert fault is FAULTS[name]
    assert fault.description
    assert replace(fault.declare({}), name="") == replace(fault.base.declare({}), name="")
    subject = Subject(fault, fault.declare({}), {})
    setup = CASES[fault.case].config.setup(subject, ScriptedConnector(), tmp_path)
    assert fault.create(setup).layout().traits == fault.base.create(setup).layout().traits


@pytest.mark.parametrize("name", sorted(VARIANTS.keys() - {"unbroken"}))
@pytest.mark.in_turns(3)
def test_valid_variant_passes_a_case_of_every_second_script(name):
    """Every second variant takes the odd scripts, and the others the even ones."""
    firsts = {script_of(i): case for i, case in reversed(CASES.items()) if case.timeout_factor == 1}
    half = sorted(VARIANTS).index(name) % 2
    results = [run(VARIANTS[name], case) for case in [*firsts.values()][half::2]]
    assert [r for r in results if r.outcome in ("failed", "error")] == []
    missed = {finding.clause for result in results for finding in result.findings}
    assert missed <= ADVISORIES.get(name, set())
    assert {result.outcome for result in results if result.profile == "core"} >= {"passed"}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param("random_walks[about=policies,block=16]", id="a lawful loss comes later"),
        pytest.param("serving_walks[about=replicas]", id="a quirk applies later"),
        pytest.param(
            "under_conditions[commit_with_no_room_for_a_copy_of_the_tail,row=186]",
            id="another page is lawfully lost",
        ),
        pytest.param(
            "under_conditions[takeover_leaves_no_stale_continuation,row=259]",
            id="the lookup was earlier",
        ),
    ],
)
def test_a_miss_with_a_lawful_cause_is_no_advisory(case):
    assert run(VARIANTS["declares-little"], CASES[case]).outcome == "passed"


def test_an_idle_connector_may_change_which_random_victims_go():
    story = "forks_go_their_own_ways,shape=deepseek-v4,edge=-1,policy=per_request"
    case = CASES[f"idle_connector_changes_nothing[{story}]"]
    assert run(VARIANTS["evicts-at-random"], case).outcome == "passed"


@pytest.mark.parametrize("eviction", ["leaf_lru", "by_use"])
def test_a_manager_that_drops_whole_leaves_gets_no_advisory_for_it(eviction):
    fault = FAULTS["cache-is-emptied-without-an-order"]
    manager = type("DropsLeaves", (fault.manager,), {"declares": {"eviction": eviction}})
    parameters = "shape=llama,edge=-1,policy=all_reusable"
    case = CASES[f"full_pool_serves_what_it_has_not_evicted[{parameters}]"]
    assert run(fault, case).outcome == "advisory"
    assert run(replace(fault, manager=manager), case).outcome == "passed"


def test_a_table_that_stops_growing_with_a_connector_fails_the_run(project):
    project.adapter("""
        def __init__(self, setup):
            super().__init__(setup)
            self.setup, self.ends = setup, {}

        def admit(self, request):
            block = self.setup.tokens_per_block
            self.ends[request.id] = -(-len(request.tokens) // block) * block
            return super().admit(request)

        def slots(self, request, group, start, stop):
            slots = super().slots(request, group, start, stop)
            return slots[: max(0, self.ends[request] - start)] if self.setup.connector else slots
    """)
    ran = project.command("run", "--impl=mine", "--clause=CONN-1", "-x").expect(1, "FAILED PAGE-1")
    failed = [case for case in ran.report["cases"] if case["outcome"] == "failed"]
    assert {case["profile"] for case in failed} == {"connector"}


def test_a_manager_that_claims_reuse_and_never_hits_fails_the_run(project):
    ran = project.command("run", "--impl=kvconform.faults:never-hits", "--clause=REUSE-3", "-x")
    ran.expect(1, "FAILED REUSE-3", "a hit of 0")


def test_a_kv_failure_says_enough_to_debug_and_to_reproduce_it(project):
    case = "owner_decodes_on_in_a_shared_tail[block=4,blocks=2,policy=all_reusable]"
    ran = project.command("run", "--impl=kvconform.faults:C1", f"--case={case}")
    ran.expect(1, f"FAILED KV-2: {CLAUSES['KV-2'].text}")
    lines = dict(
        line.split(maxsplit=1)
        for line in ran.output.splitlines()
        if line[:2] == "  " and " " in line.strip()
    )
    # Alice's prompt has 10 tokens. Bob and then Carol write their 11th over the one she decoded.
    assert lines["request"].startswith("alice,")
    assert lines["position"].startswith("10 (layer 0, keys, page ")
    assert (
        lines["expected"] == "KV of layer 0 for alice's tokens [0, 11), written by alice in step 2"
    )
    assert lines["found"] == "KV of layer 0 for carol's tokens [0, 11), written by carol in step 4"
    again = project.shell(lines["rerun"]).expect(1)
    for label in ("request", "position", "expected", "found"):
        assert lines[label] in again.output
