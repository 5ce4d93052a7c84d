"""`kvconform traits` finds what a manager does, whatever its adapter has declared."""

from dataclasses import replace

from kvconform.catalog import catalog
from kvconform.diagnose.tightening import Search
from kvconform.driver.config import Subject
from kvconform.faults import FAULTS, VARIANTS
from kvconform.protocol import Capability

SCRIPTS = (
    *("admitted_prompt_is_not_yet_reusable", "last_prompt_token_is_computed"),
    *("oldest_release_goes_first", "prefix_shrinks_from_its_tail", "repeated_prompt_hits"),
    *("near_scopes_share_only_when_equal", "owner_decodes_on_in_a_shared_tail"),
)
CASES = [case for case in catalog() if case.id.startswith(SCRIPTS) and case.config.block == 4]


def search(implementation, without=(), **traits):
    declared = implementation.declare({})
    declared = replace(declared, capabilities={*declared.capabilities} - {*without})
    found = Search(Subject(implementation, declared, traits=traits), CASES, lambda _, cases: cases)
    found.run()
    pasted = {}
    exec(found.declaration(), pasted)
    return found.failures, pasted["capabilities"], pasted["traits"]


def test_traits_that_are_too_tight_are_loosened_no_further_than_needed():
    failures, _, traits = search(VARIANTS["evicts-leaves"], eviction="lru")
    assert (failures, traits.eviction) == ([], "leaf_lru")


def test_traits_that_are_too_wide_are_tightened():
    wide = {"publishes": "finished", "eviction": "unspecified", "spare_pages": 2}
    failures, _, traits = search(VARIANTS["publishes-after-prefill"], **wide)
    assert failures == []
    assert (traits.publishes, traits.eviction, traits.spare_pages) == ("prefilled", "lru", 0)


def test_a_capability_is_added_only_if_the_manager_has_it():
    _, capabilities, _ = search(FAULTS["K1"], without=[Capability.LORA, Capability.SALT])
    assert Capability.SALT in capabilities
    assert Capability.LORA not in capabilities


def test_wrong_contents_are_never_excused():
    failures, capabilities, _ = search(FAULTS["C1"])
    assert "KV-2" in {result.findings[0].clause for result in failures}
    assert Capability.PARTIAL_REUSE in capabilities


def test_an_implementation_that_cannot_be_made_gets_no_declaration(project):
    project.adapter("def __init__(self, setup): raise RuntimeError('no memory')")
    project.shell("kvconform traits --impl=mine").expect(2, "no memory")


def test_a_trait_that_hides_a_failure_says_so():
    subject = Subject(VARIANTS["evicts-leaves"], VARIANTS["evicts-leaves"].declare({}))
    found = Search(replace(subject, traits={"eviction": "lru"}), CASES, lambda _, cases: cases)
    found.run()
    assert "# The change of `eviction` hides a failure of " in found.declaration()


def test_a_walk_alone_is_no_evidence_of_a_capability():
    variant = VARIANTS["evicts-leaves"]
    walks = [case for case in catalog() if case.id == "serving_walks[about=recurrent_drafts]"]
    found = Search(Subject(variant, variant.declare({})), [CASES[0], *walks], lambda _, c: c)
    found.run()
    assert walks
    assert Capability.RECURRENT_DRAFTS not in found.subject.declaration.capabilities


def test_the_search_takes_a_selection_and_tells_its_progress(project):
    command = "kvconform traits --impl=kvconform.faults:unbroken -k "
    project.shell(command + "one_missing_page").expect(0, "Trying 2 cases: as declared")
    project.shell(command + "nothing_is_called_so").expect(2, "No case matches")


def test_a_selection_tries_only_the_changes_that_its_cases_are_about():
    declared = FAULTS["K1"].declare({})
    declared = replace(declared, capabilities={*declared.capabilities} - {Capability.SALT})
    chosen = [case for case in CASES if case.id.startswith("repeated_prompt_hits")]
    left_out = [case for case in CASES if case not in chosen]
    found = Search(Subject(FAULTS["K1"], declared), chosen, lambda _, cases: cases, left_out)
    found.run()
    assert "Capability.SALT" not in found.declaration()
    assert "Only some cases were tried" in found.declaration()
