"""Shows, with vLLM's calls alone, that a request goes on with blocks whose load failed.

Bob shares the blocks that alice loads in the same step. When the load fails, the scheduler rewinds
alice alone, and counts on her to rewrite them before bob reads them. An abort prevents that.
"""

import sys

from _setup import BLOCK, FULL, abort, add, fail_load, new_scheduler, table, verdict


def invalid_blocks_that_bob_reads(*, aborts: bool) -> set[int]:
    scheduler = new_scheduler(FULL, policy="recompute")
    add(scheduler, "alice")
    add(scheduler, "bob")
    invalid = fail_load(scheduler, scheduler.schedule())
    if aborts:
        abort(scheduler, "alice")

    starts = {}
    for name, count in scheduler.schedule().num_scheduled_tokens.items():
        starts[name] = scheduler.requests[name].num_computed_tokens - count
        invalid -= set(table(scheduler, name)[starts[name] // BLOCK :])
    read = invalid.intersection(table(scheduler, "bob"))
    print(f"the next step starts at {starts}; bob's blocks that stay invalid: {sorted(read)}")
    return read


if __name__ == "__main__":
    control = invalid_blocks_that_bob_reads(aborts=False)
    sys.exit(verdict(bool(invalid_blocks_that_bob_reads(aborts=True)) and not control))
