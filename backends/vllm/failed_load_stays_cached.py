"""Shows, with vLLM's calls alone, that blocks whose load failed stay in its prefix cache.

A connector offers three blocks for a synchronous load, and the worker reports them invalid.
Under `kv_load_failure_policy="recompute"` the scheduler rewinds the request and counts on it to
rewrite them. If it is aborted first, nobody does, and the next request with that prompt hits them.
"""

import sys

from _setup import BLOCK, FULL, abort, add, fail_load, new_scheduler, verdict


def invalid_blocks_that_bob_hits(policy: str) -> set[int]:
    scheduler = new_scheduler(FULL, policy=policy)
    add(scheduler, "alice")
    invalid = fail_load(scheduler, scheduler.schedule())
    abort(scheduler, "alice")

    add(scheduler, "bob")
    (bob,) = scheduler.schedule().scheduled_new_reqs
    hit = invalid.intersection(bob.block_ids[0][: bob.num_computed_tokens // BLOCK])
    print(f"{policy}: bob skips {bob.num_computed_tokens} tokens; invalid blocks: {sorted(hit)}")
    return hit


if __name__ == "__main__":
    # The policy "fail" evicts the blocks, which shows that they are reported as vLLM expects.
    control, hit = invalid_blocks_that_bob_hits("fail"), invalid_blocks_that_bob_hits("recompute")
    sys.exit(verdict(bool(hit) and not control))
