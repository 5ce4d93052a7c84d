"""Shows, with nano-vllm's calls alone, that one request that is too long ends the whole engine.

Nothing refuses a prompt that is longer than the pool, or stops a request that outgrows it. The
batch then comes out empty, `assert scheduled_seqs` fails, and the requests behind it never run.

Takes the path of a checkout, and exits with 0 while the bug shows.
"""

import sys

from _nanovllm import add, load, new_scheduler, step

BLOCK, BLOCKS = 256, 4


def raises(checkout: str, prompt_length: int) -> bool:
    nano = load(checkout)
    scheduler = new_scheduler(nano, BLOCKS, BLOCK)
    add(nano, scheduler, [1] * prompt_length, max_tokens=2)
    add(nano, scheduler, [2], max_tokens=1)
    for number in (1, 2):
        try:
            step(scheduler)
        except AssertionError:
            print(f"a prompt of {prompt_length} tokens: step {number} raises AssertionError")
            return True
    return False


if __name__ == "__main__":
    pool = BLOCKS * BLOCK
    fits, outgrows, too_long = (raises(sys.argv[1], pool + extra) for extra in (-1, 0, 1))
    sys.exit(0 if (outgrows or too_long) and not fits else "The bug is gone.")
