"""Shows, with vLLM's calls alone, that blocks are freed while a load still writes to them.

Alice is aborted during an asynchronous load, and her connector also asks to keep her blocks for a
save. The scheduler frees them when either transfer ends, without asking about the other.
"""

import sys

from _setup import FULL, abort, add, end_step, new_scheduler, verdict

FREE_BLOCKS = 32


def blocks_held_for_the_load(*, saves: bool) -> int:
    scheduler = new_scheduler(FULL, loads_async=True, free_blocks=FREE_BLOCKS)
    scheduler.connector.request_finished_all_groups = lambda request, blocks: (saves, None)
    add(scheduler, "alice")
    step = scheduler.schedule()
    abort(scheduler, "alice")
    end_step(scheduler, step, finished_sending={"alice"} if saves else None)
    held: int = FREE_BLOCKS - scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
    print(f"{'after a save' if saves else 'with no save'}, the running load has {held} blocks")
    return held


if __name__ == "__main__":
    control = blocks_held_for_the_load(saves=False)
    sys.exit(verdict(blocks_held_for_the_load(saves=True) < control))
