"""Shows that aborting a request during LMCache's load makes vLLM's scheduler raise."""

import sys
import time

from _engine import BLOCK, Engine, verdict
from _lmcache import server
from vllm.v1.request import RequestStatus


def raises(engine: Engine, name: str) -> bool:
    engine.scheduler.kv_cache_manager.reset_prefix_cache()
    request = engine.add(name)
    while request.status == RequestStatus.WAITING:
        engine.step()
    engine.abort(name)
    try:
        for _ in range(20):
            engine.step()
            time.sleep(0.01)
    except AssertionError:
        print(f"{name} is reported as loaded and as saved, and the second report finds no request.")
        return True
    return False


if __name__ == "__main__":
    with server(BLOCK) as extra:
        instance = Engine("LMCacheMPConnector", extra)
        instance.serve("alice")
        # A load may be so quick that it ends in the step that begins it.
        shows = any(raises(instance, f"bob-{attempt}") for attempt in range(20))
        instance.close()
    sys.exit(verdict(shows))
