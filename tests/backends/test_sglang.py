"""Needs SGLang: `nox -s backends -- sglang` runs it."""

import pytest

CACHES = "sglang.srt.mem_cache"
MANAGERS = "sglang.srt.managers"
# For each stage: a story that catches its bug, a function, and the edit to make there.
BUGS = {
    "keys": (
        "scopes_stay_apart_when_they_compute_together",
        f"{MANAGERS}.req:Req._plain_cache_salt",
        "self._user_cache_salt",
        "None",
    ),
    "admission": (
        "prompt_of_tens_of_thousands_of_tokens",
        f"{MANAGERS}.scheduler_components.prefill_admission:PrefillAdder._commit_prefill_admission",
        "req.lock = self.tree_cache.lock(req.last_node)",
        "req.lock = self.tree_cache.lock(self.tree_cache.root_node_handle())",
    ),
    "table": (
        "prefill_then_decode",
        f"{CACHES}.allocation:alloc_for_decode_default",
        "locs = seq_lens_gpu.clone()",
        "locs = seq_lens_gpu - 1",
    ),
    "batch": (
        "prefill_then_decode",
        f"{MANAGERS}.schedule_batch:ScheduleBatch.prepare_for_extend",
        "self.out_cache_loc = out_cache_loc",
        "self.out_cache_loc = out_cache_loc.flip(0)",
    ),
    "retraction": (
        "scheduler_finishes_more_work_than_fits",
        f"{MANAGERS}.scheduler_components.request_retirer:RequestRetirer.retract",
        "release_kv_cache(req, self.tree_cache, checkpoint=False)",
        "req.kv.kv_allocated_len -= 1; release_kv_cache(req, self.tree_cache, checkpoint=False)",
    ),
    "release": (
        "prefill_then_decode",
        f"{CACHES}.common:release_kv_cache",
        "tree_cache.unlock(req.lock)",
        "pass",
    ),
    "flush": (
        "old_weights_leave_nothing_to_hit",
        f"{MANAGERS}.scheduler:Scheduler.flush_cache",
        "self.tree_cache.reset()",
        "pass",
    ),
}


@pytest.mark.parametrize("stage", BUGS)
def test_a_bug_in_any_stage_is_caught(engine, stage):
    engine("sglang").check_that_a_bug_is_caught(*BUGS[stage])


def test_a_fix_turns_its_known_failures_green(engine):
    """The fix is made in the Python core, as the Rust core is compiled."""
    split = f"{CACHES}.unified_cache.unified_tree_core:UnifiedTreeCore._split_node"
    renewal = "child.last_access_time = get_and_increase_time_counter()"
    with_python_core = engine("sglang", "baseline-python.json", core="python")
    script = "split_renews_the_unmatched_rest.py"
    with_python_core.check_that_a_fix_is_seen(script, (split, (renewal, "pass")))
