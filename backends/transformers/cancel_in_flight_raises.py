"""Shows, with transformers' calls alone, that cancelling a request can crash `update_batch`.

Cancelling frees the request's table and leaves its status as it was. If its batch is still in
flight and completes a block, the update then looks for that table.
"""

import sys

from _loop import PAGE, Loop, verdict


def raises(prompt_length: int) -> bool:
    loop = Loop()
    loop.add("alice", list(range(prompt_length)))
    loop.prepare_next_batch()
    loop.add("bob", [7])
    loop.scheduler.set_request_cancellation("alice")
    loop.prepare_next_batch()
    try:
        loop.update_batch()
    except KeyError as error:
        print(f"{prompt_length} tokens: update_batch raises {error!r}")
        return True
    print(f"{prompt_length} tokens: update_batch returns")
    return False


if __name__ == "__main__":
    sys.exit(verdict(not raises(PAGE - 1) and raises(PAGE)))
