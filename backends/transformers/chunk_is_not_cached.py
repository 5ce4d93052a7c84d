"""Shows, with transformers' calls alone, that asynchronous batching leaves blocks uncached.

Scheduling a prompt's last chunk sets its status to `DECODING`. The update of the chunk before comes
after that, and marks no blocks unless the status is `PREFILLING`. The count is never made up.
"""

import sys

from _loop import BATCH_TOKENS, Loop, verdict

PROMPT = list(range(BATCH_TOKENS + 1))


def hit_after(*calls: str) -> int:
    loop = Loop()
    loop.add("alice", PROMPT)
    for call in calls:
        {"prepare": loop.prepare_next_batch, "update": loop.update_batch}[call]()
    loop.scheduler.finish_request("alice")
    hit: int = loop.cache.search_prefix_match("bob", PROMPT)
    print(f"{', '.join(calls)}: bob reuses {hit} of {len(PROMPT)} tokens")
    return hit


if __name__ == "__main__":
    synchronous = hit_after("prepare", "update", "prepare", "update")
    asynchronous = hit_after("prepare", "prepare", "update", "update")
    sys.exit(verdict(asynchronous < synchronous))
