"""Shows, with vLLM's calls alone, that a synchronous load into a Mamba group can crash `schedule`.

The request takes one block for the state that is loaded, and one for the state that its step
writes. `MambaManager.get_num_blocks_to_allocate` counts only one. With a block fewer in the pool
the request waits, and with one more it runs.
"""

import sys

from _setup import BLOCK, FULL, LOADED_BLOCKS, MAMBA, PROMPT, add, new_scheduler, verdict

NEEDED = (LOADED_BLOCKS + 1) + 2
"""The blocks that the request needs: four for attention, and two for its states."""


def outcome(free_blocks: int) -> str:
    scheduler = new_scheduler(FULL, MAMBA, free_blocks=free_blocks)
    add(scheduler, "alice", PROMPT[: LOADED_BLOCKS * BLOCK + 2])
    try:
        result = "runs" if scheduler.schedule().num_scheduled_tokens else "waits"
    except ValueError as error:
        result = f"raises {error!r}"
    print(f"{free_blocks} free blocks: {result}")
    return result.split()[0]


if __name__ == "__main__":
    outcomes = [outcome(NEEDED - missing) for missing in (2, 1, 0)]
    sys.exit(verdict(outcomes == ["waits", "raises", "runs"]))
