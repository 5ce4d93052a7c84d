"""Shows, in LMDeploy's own loop, that a preempted request can overwrite another's prefix.

A preempted sequence keeps its blocks, and is matched again from the last block that it published.
What another request has published since is appended to its table, after the blocks that it already
has for those tokens. So its next tokens are written into a shared block.
"""

import sys

from _server import BLOCK, Server, verdict

# With 16 tokens ahead, this takes two blocks at once, and publishes neither.
REQUEST = list(range(BLOCK - 1)), BLOCK + 8


def errors(blocks: int) -> list[str]:
    server = Server(blocks)
    server.serve(REQUEST, REQUEST)
    print(f"two equal requests in {blocks} blocks: {server.executor.errors[:1] or 'no error'}")
    return server.executor.errors


if __name__ == "__main__":
    sys.exit(verdict(not errors(blocks=6) and bool(errors(blocks=5))))
