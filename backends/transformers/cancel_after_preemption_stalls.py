"""Shows, with transformers' calls alone, that a cancellation after a preemption stops all serving.

A preemption sets `Scheduler.block_new_requests`, and only a request that finishes clears it. If the
last running request is cancelled instead, no waiting request is ever scheduled again.
"""

import sys

from _loop import CACHE_TOKENS, Loop, verdict


def run_one_batch(loop: Loop) -> bool:
    if not loop.prepare_next_batch():
        return False
    loop.update_batch()
    return True


def serves_the_victim(*, cancels: bool) -> bool:
    """Two requests fit at first, and then outgrow the cache together."""
    loop = Loop()
    for token, name in enumerate(["alice", "bob"]):
        loop.add(name, [token + 1] * (CACHE_TOKENS // 4), CACHE_TOKENS // 3)
    while not loop.scheduler.block_new_requests:
        run_one_batch(loop)
    if cancels:
        (survivor,) = loop.scheduler.active_requests
        loop.scheduler.set_request_cancellation(survivor)
    try:
        while run_one_batch(loop):
            pass
    except RuntimeError as error:
        print(f"the loop raises {error!r}")
    waiting = list(loop.scheduler.waiting_requests)
    print(f"{'With' if cancels else 'Without'} a cancellation, these wait for ever: {waiting}")
    return not waiting


if __name__ == "__main__":
    sys.exit(verdict(serves_the_victim(cancels=False) and not serves_the_victim(cancels=True)))
