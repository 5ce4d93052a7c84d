"""Shows, in LMDeploy's own loop, that a recurrent model's chat stays at its first checkpoint.

After a hit that ends inside a block, the rest of the prompt's blocks are kept out of the trie until
the next allocation. The prefill's checkpoint then has no node to hang on, and is not saved.
"""

import sys

from _server import BLOCK, Server, verdict


def hits(first: int) -> list[int]:
    server, lengths = Server(64, recurrent=True), range(first, 10 * BLOCK, 2 * BLOCK)
    found = [server.serve((list(range(length)), BLOCK))[0] for length in lengths]
    print(f"turns of {list(lengths)} tokens reuse {found}")
    return found


if __name__ == "__main__":
    aligned, unaligned = hits(BLOCK), hits(BLOCK + 1)
    sys.exit(verdict(unaligned[-1] < aligned[-1]))
