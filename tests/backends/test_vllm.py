"""Needs vLLM: `nox -s backends -- vllm` runs it."""

from pathlib import Path

import pytest
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from kvconform.adapters.vllm.registry import DEFAULTS, NOT_RUN
from kvconform.adapters.vllm.release import TRIED

SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
# For each stage: a story that catches its bug, a function, and the edit to make there.
BUGS = {
    "hashing": (
        "thue_morse_prompts_do_not_collide",
        "vllm.v1.core.kv_cache_utils:hash_block_tokens",
        "(parent_block_hash, curr_block_token_ids_tuple, extra_keys)",
        "(curr_block_token_ids_tuple, extra_keys)",
    ),
    "pool": (
        "hundreds_share_one_prefix",
        "vllm.v1.core.block_pool:BlockPool.touch",
        "ref_cnt += 1",
        "ref_cnt = 1",
    ),
    "preemption": (
        "synchronous_load_fails",
        f"{SCHEDULER}._preempt_request",
        "request.num_computed_tokens = 0",
        "pass",
    ),
    "scheduler's output": (
        "prefill_then_decode",
        f"{SCHEDULER}._make_cached_request_data",
        "get_block_ids(allow_none=True)",
        "get_block_ids(allow_none=True) and tuple([1] for _ in req_to_new_blocks[req_id].blocks)",
    ),
    "runner": (
        "prefill_then_decode",
        "vllm.v1.worker.gpu.model_runner:GPUModelRunner.update_requests",
        "overwrite=False",
        "overwrite=True",
    ),
    "stop": (
        "hundreds_of_requests_in_one_batch",
        f"{SCHEDULER}.update_from_output",
        "self._free_request(request)",
        "self._free_request(request, delay_free_blocks=True)",
    ),
}


def test_every_registered_connector_is_run_or_has_a_reason():
    assert sorted(KVConnectorFactory._registry) == sorted([*DEFAULTS, *NOT_RUN])


def test_every_tried_release_but_the_pinned_one_has_a_baseline_of_its_own():
    baselines = (Path(__file__).parents[2] / "backends/vllm/releases").glob("*.json")
    assert sorted(["0.36.0", *(baseline.stem for baseline in baselines)]) == sorted(TRIED)


@pytest.mark.parametrize("stage", BUGS)
def test_a_bug_in_any_stage_is_caught(engine, stage):
    engine("vllm").check_that_a_bug_is_caught(*BUGS[stage])


def test_a_fix_turns_its_known_failures_green(engine):
    delay = "delay_free_blocks |= connector_delay_free_blocks"
    noting = f"{delay}; request.saves = connector_delay_free_blocks"
    notes_the_save = f"{SCHEDULER}._free_request", (delay, noting)
    free = "self._free_blocks(self.requests[req_id])"
    waits_for_both = (
        f"{SCHEDULER}._update_from_kv_xfer_finished",
        (free, "req.saves or self._free_blocks(req)"),
        (free, f"self.requests[req_id].saves = False; req_id in self._aborted_kv_loads or {free}"),
    )
    script = "first_transfer_frees_both.py"
    engine("vllm").check_that_a_fix_is_seen(script, notes_the_save, waits_for_both)


SHELF = (Path(__file__).parents[2] / "examples/connector/vllm_shelf.py").read_text()
SHELF_OPTIONS = "connector=Shelf", "module=shelf", 'extra={"path": "{store}"}'


def run_shelf(project, source, *arguments):
    project.write("shelf.py", source)
    options = (f"--impl-option={option}" for option in SHELF_OPTIONS)
    return project.command("run", "--impl=vllm", "-n1", *options, *arguments)


def test_the_example_connector_passes_on_several_ranks(project):
    ran = run_shelf(project, SHELF, "--clause=STORE-3", "--clause=STORE-4").expect(0, "with Shelf")
    assert any("rank" in case["id"] and case["outcome"] == "passed" for case in ran.report["cases"])


def test_a_connector_that_needs_a_process_group_gets_no_verdict(project):
    barrier = "import vllm.distributed as groups; groups.get_tp_group().barrier(); self._rank ="
    ran = run_shelf(project, SHELF.replace("self._rank =", barrier), "--clause=STORE-3")
    ran.expect(2, "without=ranks")
