"""Shows, in LMDeploy's own loop, that preemption can feed a token to a recurrent state twice.

A sequence is preempted while its last step is in flight, and that step's output is dropped. If room
is found before its blocks are taken, it repeats the step, from the state that the step has left.
This needs no prefix caching.
"""

import sys

from _server import BLOCK, Server, verdict

# Alice needs a second block a few steps before Bob ends.
ALICE, BOB = ([1] * (BLOCK - 16), 32), ([2] * 8, 24)


def errors(blocks: int) -> list[str]:
    server = Server(blocks, recurrent=True, reuse=False)
    server.serve(ALICE, BOB)
    print(f"in {blocks} blocks: {server.executor.errors[:1] or 'no error'}")
    return server.executor.errors


if __name__ == "__main__":
    sys.exit(verdict(not errors(blocks=3) and bool(errors(blocks=2))))
