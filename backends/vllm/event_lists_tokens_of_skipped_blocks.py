"""Shows, with vLLM's calls alone, that a `BlockStored` event can have more tokens than its hashes.

A Mamba group caches only the block in which a step ends. The event leaves out the other blocks'
hashes and keeps their tokens, so a router cannot tell which tokens the one hash stands for.
"""

import sys

from _setup import BLOCK, FULL, MAMBA, add, new_scheduler, verdict


def has_surplus_tokens(kind: str, spec: object) -> bool:
    scheduler = new_scheduler(spec)
    scheduler.kv_cache_manager.block_pool.enable_kv_cache_events = True
    add(scheduler, "bob")
    scheduler.schedule()
    (event,) = scheduler.kv_cache_manager.block_pool.take_events()
    hashes, tokens = len(event.block_hashes), len(event.token_ids)
    print(f"{kind}: {hashes} hashes for {tokens} tokens, in blocks of {BLOCK}")
    return tokens > hashes * BLOCK


if __name__ == "__main__":
    sys.exit(verdict(not has_surplus_tokens("full", FULL) and has_surplus_tokens("mamba", MAMBA)))
