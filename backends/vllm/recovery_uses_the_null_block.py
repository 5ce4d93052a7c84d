"""Shows, with vLLM's calls alone, that recovery from a failed load resumes on the null block.

A sliding-window or Mamba group gets blocks only for the end of an external prefix. Under
`kv_load_failure_policy="recompute"` the scheduler rewinds to the first invalid block, as if all
before it had been loaded. The window or state that the next token reads is then the null block.
"""

import sys

import _setup
from _setup import BLOCK, NULL_BLOCK, add, fail_load, new_scheduler, table, verdict


def reads_the_null_block(kind: str, spec: object) -> bool:
    scheduler = new_scheduler(spec, policy="recompute", loads_async=True)
    add(scheduler, "alice")
    fail_load(scheduler, scheduler.schedule())

    (alice,) = scheduler.schedule().scheduled_new_reqs
    start, blocks = alice.num_computed_tokens, table(scheduler, "alice")
    print(f"{kind}: alice resumes at token {start}, with the blocks {blocks}")
    return bool(start and blocks[(start - 1) // BLOCK] == NULL_BLOCK)


if __name__ == "__main__":
    control = reads_the_null_block("full", _setup.FULL)
    window = reads_the_null_block("window", _setup.WINDOW)
    mamba = reads_the_null_block("mamba", _setup.MAMBA)
    sys.exit(verdict(window and mamba and not control))
