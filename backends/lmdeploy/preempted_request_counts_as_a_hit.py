"""Shows, in LMDeploy's own loop, that a preempted request's own blocks count in the hit rate.

`suppress_match_stats` is there to leave them out. It is set when another request takes the blocks,
and not when the request gives them up itself, in an attempt to resume that finds no room.
"""

import sys

from _server import BLOCK, Server, verdict

ALICE, BOB = ([1] * (2 * BLOCK - 16), 32), ([2] * 8, 40)


def hit_rate(blocks: int) -> float:
    server = Server(blocks)
    server.serve(ALICE, BOB)
    rate: float = server.scheduler.schedule_metrics.prefix_cache_hit_rate
    print(f"two requests with nothing in common, in {blocks} blocks: a hit rate of {rate:.0%}")
    return rate


if __name__ == "__main__":
    sys.exit(verdict(hit_rate(blocks=4) < hit_rate(blocks=3)))
