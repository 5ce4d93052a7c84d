"""Shows, in LMDeploy's own loop, that whole blocks of a reply are lost to the next turn.

Blocks enter the trie only when their sequence allocates another, and not when it ends. So what was
allocated ahead and then filled is dropped.
"""

import sys

from _server import BLOCK, REPLY, Server, verdict

NEW_TOKENS = BLOCK


def next_turn_hit(length: int) -> int:
    server, prompt = Server(8), list(range(length))
    server.serve((prompt, NEW_TOKENS))
    [hit] = server.serve((prompt + [REPLY] * NEW_TOKENS + [1], 1))
    print(f"a prompt of {length} tokens and a reply of {NEW_TOKENS}: the next turn reuses {hit}")
    return hit


if __name__ == "__main__":
    sys.exit(verdict(next_turn_hit(BLOCK // 2) > next_turn_hit(BLOCK - 1)))
