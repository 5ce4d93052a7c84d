"""Shows, with transformers' calls alone, that a request which just fits fails if batches overlap.

Its last step is in flight, and it is still asked to have room for one more. 5.19.0 finds that out
as it schedules, and ends the loop. 5.27.1 does in `update_batch`, and fails this request alone.
"""

import sys

from _loop import CACHE_TOKENS, Loop, verdict

PROMPT = [1] * 8
# The last token that is generated needs no KV.
NEW_TOKENS = CACHE_TOKENS - len(PROMPT) + 1


def finishes(batches_ahead: int) -> bool:
    loop = Loop()
    alice = loop.add("alice", PROMPT, NEW_TOKENS)
    try:
        for _ in range(batches_ahead):
            loop.prepare_next_batch()
        while loop.prepare_next_batch():
            loop.update_batch()
    except RuntimeError as error:
        print(f"the loop raises {error!r}")
    generated, status = alice.generated_len(), alice.status.name
    print(f"{batches_ahead} ahead: alice is {status} after {generated} of {NEW_TOKENS} tokens")
    return bool(status == "FINISHED")


if __name__ == "__main__":
    sys.exit(verdict(finishes(batches_ahead=0) and not finishes(batches_ahead=1)))
