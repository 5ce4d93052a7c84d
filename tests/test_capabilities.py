"""Whatever an adapter declares is exercised, and what its backend did can be said."""

from dataclasses import replace

import pytest

from kvconform import protocol
from kvconform.catalog import catalog, load_case
from kvconform.driver.config import Subject
from kvconform.faults import VARIANTS
from kvconform.faults.hooks import Hooked
from kvconform.faults.registry import PLAIN, WITH_TENSORS
from kvconform.protocol import Capability
from kvconform.runner import run_case

CASES = {case.id: case for case in catalog() if not case.is_thorough and case.timeout_factor == 1}
NEEDS = {case.needs for case in catalog() if not (case.is_random or case.is_thorough)}

PREREQUISITES = {
    "reuse": "partial_reuse enable_block_reuse lora salt media probe policies prefill_only "
    "priorities reset cached_pages events host_tier disk_tier dtype layouts ranks draft_cache",
    "reuse partial_reuse": "enable_partial_reuse copy_on_partial_reuse",
    "reuse policies": "conversations",
    "reuse policies conversations": "close_conversation",
    "reuse policies recurrent": "branch_snapshots",
    "reuse policies conversations window": "drop_extended_turns",
    "reuse policies window": "window_branch_snapshots",
    "reuse priorities host_tier": "offload_priority",
    "reuse priorities": "retention_ranges",
    "reuse disk_tier": "disk_copies",
    "config": "config_1_4",
    "window": "window_mixes sinks group_block_sizes",
    "connector window": "connector_mixes",
    "connector": "disaggregated clock",
    "host_tier": "suspend",
    "drafts": "tree_drafts",
    "drafts recurrent": "recurrent_drafts",
    "tensors": "store",
    "tensors reuse": "scales",
    "tensors store lora": "lora_names",
}
"""What it makes no sense to declare without."""


def alone(capability):
    needed = (key for key, names in PREREQUISITES.items() if capability.value in names.split())
    return {capability, *map(Capability, next(needed, "").split())}


@pytest.mark.parametrize("block_sizes", [None, [1]])
@pytest.mark.parametrize("capability", [c for c in Capability if c is not Capability.TENSORS])
def test_each_capability_alone_has_a_case(capability, block_sizes):
    """The case is chosen for the narrow declaration, and run on the whole reference."""
    whole = replace(WITH_TENSORS.declare({}), block_sizes=block_sizes)
    narrow = replace(whole, capabilities=alone(capability))
    its_cases = (
        case.fit(narrow) if case.fit else case
        for case in catalog()
        if capability in case.needs <= narrow.capabilities
        and not (case.is_random or case.is_thorough)
    )
    subject = Subject(WITH_TENSORS, whole)
    assert any(run_case(case, subject).outcome == "passed" for case in its_cases)


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_declares_only_what_a_case_can_exercise(name):
    """Otherwise a whole run on it would give no verdict."""
    declared = set(VARIANTS[name].declare({}).capabilities)
    exercised = set().union(*(needed for needed in NEEDS if needed <= declared))
    assert declared - exercised <= {Capability.TENSORS}


def test_a_run_that_has_not_exercised_a_capability_gives_no_verdict(project):
    project.write(
        "mine.py",
        "from dataclasses import replace\n"
        "from kvconform.faults import VARIANTS\n"
        "from kvconform.protocol import Capability\n"
        "lacks = frozenset(Capability) - {Capability.SALT}\n"
        "kvconform_implementation = replace(VARIANTS['without-reuse'], lacks=lacks)\n",
    )
    ran = project.command("run", "--impl=mine", "-n", "0")
    ran.expect(2, "declares `salt`, and no case could exercise it", "Unsupported: needs ")


def test_a_state_that_is_never_restored_shows_in_blocks_of_1():
    class NeverRestores(Hooked):
        def look_up(self, request):
            branch = super().look_up(request)
            for group in self.states if request.history else ():
                row = request.table.pages[group.index]
                group.pool.unlock(row[request.history - 1, None])
                row[request.history - 1] = group.pool.allocate(1)[0]
            return branch

    parameters = "shape=mamba-hybrid,edge=-1,policy=all_reusable"
    case = CASES[f"full_pool_serves_what_it_has_not_evicted[{parameters}]"]
    declared = replace(PLAIN.declare({}), block_sizes=[1])
    assert run_case(case, Subject(PLAIN, declared)).outcome == "passed"
    broken = replace(PLAIN, manager=NeverRestores)
    assert run_case(case, Subject(broken, declared)).findings[0].clause == "KV-1"


class NeedsAttention(Hooked):
    def __init__(self, setup):
        if all(layer.kind != "full" for layer in setup.layers):
            raise protocol.UnsupportedSetupError("it needs a layer of full attention")
        super().__init__(setup)


def test_a_backend_may_refuse_a_mix_of_what_it_declares():
    variant = replace(PLAIN, manager=NeedsAttention)
    subject = Subject(variant, variant.declare({}))
    refused = run_case(next(c for c in CASES.values() if "shape=state-only" in c.id), subject)
    assert refused.outcome == "unsupported"
    assert "it needs a layer of full attention" in refused.reason
    assert run_case(CASES["random_walks[about=hybrid,block=4]"], subject).outcome == "passed"


def run_steps(project, variant, *steps):
    case = load_case(project.folder / project.scenario(steps=list(steps)))
    return run_case(case, Subject(variant, variant.declare({})))


def admit(name, tokens):
    return {"op": "admit", "request": name, "tokens": list(tokens)}


def step(**wanted):
    return {"op": "step", "wanted": wanted}


OVERTAKING = admit("slow", range(17)), admit("fast", range(17)), step(slow=4, fast=12), step(slow=9)


def test_a_request_may_skip_what_its_twin_has_computed(project):
    sound = VARIANTS["skips-ahead"]

    class DoesNotSaySo(sound.manager):
        def reserve(self, wanted):
            return replace(super().reserve(wanted), skipped=())

    class SkipsTooFar(sound.manager):
        def reserve(self, wanted):
            step = super().reserve(wanted)
            granted = {**step.granted, **dict.fromkeys(step.skipped, range(16, 17))}
            return replace(step, granted=granted)

    assert run_steps(project, sound, *OVERTAKING).outcome == "passed"
    for manager, clause in (DoesNotSaySo, "CALL-2"), (SkipsTooFar, "REUSE-1"):
        result = run_steps(project, replace(sound, manager=manager), *OVERTAKING)
        assert result.findings[0].clause == clause


class CopiesWithinAStep(VARIANTS["without-reuse"].manager):
    """Bob begins with a copy of the first two tokens that Alice computes in the same step."""

    after = "alice"

    def admit(self, request):
        super().admit(request)
        return protocol.Admission.QUEUED

    def reserve(self, wanted):
        if "bob" not in wanted:
            return super().reserve(wanted)
        step = super().reserve(wanted)
        source, target = (self.slots(name, 0, 0, 1)[0] for name in ("alice", "bob"))
        copy = protocol.Copy(source, target, 2, after=self.after)
        return protocol.Reservation({**step.granted, "bob": range(2, 3)}, copies=[copy])


@pytest.mark.parametrize(
    ("after", "clauses"), [("alice", []), (None, ["REUSE-1"]), ("bob", ["KV-1"]), ("x", ["CALL-2"])]
)
def test_a_copy_may_follow_one_requests_pass(project, after, clauses):
    manager = type("Manager", (CopiesWithinAStep,), {"after": after})
    lacks = frozenset(Capability) - {Capability.REUSE, Capability.PARTIAL_REUSE}
    variant = replace(PLAIN, manager=manager, lacks=lacks)
    steps = admit("alice", [1, 2, 3]), admit("bob", [1, 2, 4]), step(alice=3, bob=3)
    assert [f.clause for f in run_steps(project, variant, *steps).findings] == clauses


class HoldsPagesForAllItsTokens(VARIANTS["preempts"].manager):
    """Once there is room, a preempted request holds pages for what it has generated too."""

    waiting = 0

    def preempt(self, victim):
        self.waiting = -(-len(victim.tokens) // self.block)
        return super().preempt(victim)

    def release(self, request, reason):
        super().release(request, reason)
        if reason == "aborted":
            self.waiting = 0

    def usage(self):
        (usage,) = super().usage()
        if usage.in_use or not self.waiting:
            return [usage]
        return [protocol.Usage(self.waiting, 0, usage.cached + usage.free - self.waiting)]


def test_a_preempted_request_may_hold_pages_for_its_reply_before_its_grant(project):
    def decode(*names):
        return {"op": "append", "sampled": dict.fromkeys(names, 7)}, step(**dict.fromkeys(names, 1))

    steps = [admit("old", [1]), admit("young", [2]), step(old=1, young=1)]
    steps += [op for _ in range(8) for op in decode("old", "young")]
    steps += [{"op": "finish", "request": "old"}, step(), {"op": "abort", "request": "young"}]
    settings = {"kv_cache_config": {"tokens_per_block": 4, "max_tokens": 16}}
    case = load_case(project.folder / project.scenario(llm_args=settings, steps=steps))
    variant = replace(VARIANTS["preempts"], manager=HoldsPagesForAllItsTokens)
    declared = replace(variant.declare({}), capabilities={Capability.REUSE, "partial_reuse"})
    assert run_case(case, Subject(variant, declared)).outcome == "passed"
