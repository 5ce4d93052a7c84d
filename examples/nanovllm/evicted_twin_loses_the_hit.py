"""Shows, with nano-vllm's calls alone, that evicting a duplicate block loses its twin's hit.

Two requests compute the same block in one batch, and the index keeps only the later one. Recycling
that block deletes the entry, although the other request still holds the same KV.

Takes the path of a checkout, and exits with 0 while the bug shows.
"""

import sys

from _nanovllm import add, load, new_scheduler, step

BLOCK = 256
PROMPT = [1] * (BLOCK + 1)


def hit_of_carol(checkout: str, *, with_twin: bool) -> int:
    nano = load(checkout)
    scheduler = new_scheduler(nano, blocks=4, block_size=BLOCK)
    add(nano, scheduler, PROMPT, max_tokens=64)  # Alice, who lives throughout.
    if with_twin:
        add(nano, scheduler, PROMPT, max_tokens=1)
    step(scheduler)
    add(nano, scheduler, [2] * len(PROMPT), max_tokens=1)  # Takes every block but Alice's.
    step(scheduler)

    carol = add(nano, scheduler, PROMPT, max_tokens=1)
    scheduler.schedule()
    print(f"{'with' if with_twin else 'without'} a twin: carol reuses {carol.num_cached_tokens}")
    return int(carol.num_cached_tokens)


if __name__ == "__main__":
    control, hit = (hit_of_carol(sys.argv[1], with_twin=twin) for twin in (False, True))
    sys.exit(0 if hit < control else "The bug is gone.")
