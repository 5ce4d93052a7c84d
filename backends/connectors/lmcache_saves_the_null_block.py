"""Shows that LMCache saves vLLM's null block as a window's KV, over a good entry in Redis.

Two requests with one prompt arrive together, and both lookups miss. The second then hits the
first's blocks in vLLM, with the null block before its window, and saves its table from token 0.
"""

import json
import sys
import time

from _engine import BLOCK, PROMPT, Engine, verdict
from _lmcache import HOST, redis_server, server

CHUNK = WINDOW = 2 * BLOCK
PAUSE = 0.5
"""Seconds between steps, so that each save reaches Redis and leaves LMCache's memory in time."""


def later_hit(engine: Engine, prompt: list[int], writers: int) -> tuple[int, bool]:
    for number in range(writers):
        engine.add(f"writer-{number}-of-{writers}", prompt)
    while engine.scheduler.has_requests():
        engine.step()
        time.sleep(PAUSE)
    engine.scheduler.kv_cache_manager.reset_prefix_cache()
    hit, is_right = engine.serve(f"reader-of-{writers}", prompt)
    held = "the same" if is_right else "other"
    print(f"{writers} at once: a later hit of {hit} holds {held} values")
    return hit, is_right


if __name__ == "__main__":
    with redis_server() as port:
        back_end = json.dumps({"type": "resp", "host": HOST, "port": port})
        flags = "--separate-object-groups", "--l2-store-policy=skip_l1", f"--l2-adapter={back_end}"
        with server(CHUNK, *flags) as extra:
            # With this budget, the second writer runs a step after the first.
            instance = Engine("LMCacheMPConnector", extra, window=WINDOW, budget=len(PROMPT))
            found = [later_hit(instance, [n, *PROMPT[1:]], writers=n) for n in (1, 2)]
            instance.close()
    sys.exit(verdict(found == [(CHUNK, True), (CHUNK, False)]))
