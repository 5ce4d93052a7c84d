"""A connector for TensorRT-LLM as the subject, under kvref."""

import json
import time
from dataclasses import replace
from pathlib import Path

import pytest

from kvconform.adapters import check_options
from kvconform.driver.config import Subject
from kvconform.driver.store import MOST_WAITS
from kvconform.faults.slow_store import LOADS_SLOWLY, LoadsSlowly
from kvconform.runner import run_case
from kvconform.testing import cases

SHELF = (Path(__file__).parents[1] / "examples/connector/shelf.py").read_text()
OPTIONS = {"connector": "Scheduler,Worker", "module": "shelf", "extra": '{"SHELF": "{store}"}'}
APART = "--case=store_keeps_evicted_caches_apart"


def run(project, *arguments, impl="kvref", **changes):
    options = (f"--impl-option={key}={value}" for key, value in (OPTIONS | changes).items())
    return project.command("run", f"--impl={impl}", *options, *arguments)


def culprits(ran):
    failed = (case for case in ran.report["cases"] if case["outcome"] == "failed")
    return {case["findings"][0]["details"]["at fault"].partition(":")[0] for case in failed}


def test_example_passes_the_clauses_for_a_store(project):
    project.write("shelf.py", SHELF)
    ran = run(project, *(f"--clause=STORE-{number}" for number in range(1, 6))).expect(0)
    assert ran.report["connector"] == "Scheduler,Worker"
    passed = (case for case in ran.report["cases"] if case["outcome"] == "passed")
    assert {case["clauses"][0] for case in passed} >= {f"STORE-{n}" for n in range(1, 6)}


def test_connector_that_forgets_the_salt_is_blamed(project):
    project.write("shelf.py", SHELF.replace("request.cache_salt", "None"))
    assert culprits(run(project, APART).expect(1, "STORE-2")) == {"the connector"}


def test_manager_that_forgets_the_salt_is_blamed(project):
    project.write("shelf.py", SHELF)
    project.write(
        "forgetful.py",
        """
        from dataclasses import replace
        from kvconform.adapters.kvref import Manager, kvconform_implementation

        admit = Manager.admit
        Manager.admit = lambda self, r: admit(self, replace(r, scope=replace(r.scope, salt=None)))
        """,
    )
    assert culprits(run(project, APART, impl="forgetful").expect(1)) == {"the manager"}


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"extra": "{SHELF"}, "is not JSON"),
        ({"extra": json.dumps([1])}, "should be a JSON object"),
        ({"shared": "maybe"}, "should be yes or no"),
        ({"blocks": "4;8"}, "whole numbers"),
        ({"module": "nowhere"}, "nowhere"),
        ({"connector": "Scheduler,Wroker"}, "Wroker"),
        ({"without": "salts"}, "salts"),
    ],
)
def test_bad_option_gives_no_verdict(project, changes, phrase):
    project.write("shelf.py", SHELF)
    run(project, APART, **changes).expect(2, phrase)


def test_error_for_an_unknown_option_lists_each_option_once():
    """SGLang's adapter checks the value of `connector` itself, and shares the other options."""
    with pytest.raises(ValueError, match=r"It takes: connector=HiCache; module$"):
        check_options("sglang", {"x": "1"}, {"connector": ["HiCache"]}, ["connector", "module"])


VALID_FORMS = {
    "offers the whole prompt": {
        "(len(tokens) - 1) // self._block": "len(tokens) // self._block",
        "start = (max(tracked.found) + 1) * self._block": (
            "start = min((max(tracked.found) + 1) * self._block, len(tracked.tokens) - 1)"
        ),
    },
    "has only the hooks for layer groups": {
        "def update_state_after_alloc(": "def update_state_after_alloc_by_layer_group(",
        "def request_finished(": "def request_finished_by_layer_group(",
        "data.new_block_ids": "data.new_block_ids_by_layer_group[0]",
        "def register_kv_caches(": "def register_kv_cache_layout(",
        "kv_cache_tensor.flatten(1).view(torch.uint8)": (
            "kv_cache_tensor.group_of_layer(1).regions[0].as_tensor()"
        ),
    },
    "reads the reserved loads and the ranks": {
        "plan = Plan()": "plan = Plan(list(scheduler_output.prefix_loads))",
        "llm_args.model,": "llm_args.model, llm_args.pipeline_parallel_size,",
    },
}


def shelf_with(edits):
    text = SHELF
    for old, new in edits.items():
        assert old in text
        text = text.replace(old, new)
    return text


@pytest.mark.parametrize("form", VALID_FORMS)
@pytest.mark.in_turns(5)
def test_connector_that_is_valid_upstream_passes(project, form):
    project.write("shelf.py", shelf_with(VALID_FORMS[form]))
    run(project, "--clause=STORE-1", "--shard=1/3").expect(0)


def test_connector_that_relies_on_block_hashes_fails(project):
    """TensorRT-LLM's manager V2 gives a connector no block hashes."""
    saved = "range(start // self._block, stop // self._block)"
    project.write("shelf.py", shelf_with({saved: "range(len(data.block_hashes))"}))
    run(project, "--clause=STORE-1", "--shard=1/3", "-x").expect(1, "STORE-1")


def test_loads_that_end_and_begin_again_for_ever_fail_their_clause(monkeypatch):
    """No single transfer stalls, so only the count of empty steps shows it."""

    class LoadsForEver(LoadsSlowly):
        steps, is_loading = 0, False

        def reserve(self, wanted):
            self.steps += 1
            assert self.steps <= 2 * MOST_WAITS, "the suite is still waiting"
            self.is_loading = True
            return super().reserve({})

        def computed(self, granted):
            self.is_loading = False
            return super().computed(granted)

        def is_transferring(self):
            return self.is_loading

    monkeypatch.setattr(time, "sleep", lambda _: None)
    broken = replace(LOADS_SLOWLY, manager=LoadsForEver)
    (case,) = cases(keyword="stored_block_is_no_hit_after_another_prefix")
    finding = run_case(case, Subject(broken, broken.declare({}))).findings[0]
    assert (finding.clause, "begin anew" in finding.message) == ("STORE-5", True)
