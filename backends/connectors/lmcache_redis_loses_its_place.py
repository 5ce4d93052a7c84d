"""Shows that one missing or short entry ends the use of one of LMCache's connections to Redis."""

import select
import sys
from importlib.metadata import version
from typing import Any

import redis
from _lmcache import HOST, redis_server
from lmcache.lmcache_redis import LMCacheRedisClient  # type: ignore[import-not-found]

SIZE, SECONDS = 4096, 3


def answer(client: Any) -> str:
    if not select.select([client.event_fd()], [], [], SECONDS)[0]:
        return "no answer"
    ((_, is_ok, _, found),) = client.drain_completions()
    return "a hit" if is_ok and all(found) else "a miss"


def lookup_after_loading(port: int, key: str) -> str:
    """The answer for an intact entry, on the connection that has tried to load `key`."""
    client, buffer = LMCacheRedisClient(HOST, port, 1), memoryview(bytearray(SIZE))
    client.submit_batch_get([key], [buffer])
    load = answer(client)
    client.submit_batch_exists(["intact"])
    lookup = answer(client)
    client.close()
    print(f"Loading the {key} entry gets {load}. A lookup of the intact one then gets {lookup}.")
    return lookup


if __name__ == "__main__":
    with redis_server() as redis_port:
        redis.Redis(HOST, redis_port).mset({"intact": bytes(SIZE), "short": bytes(SIZE // 2)})
        control, *others = (
            lookup_after_loading(redis_port, key) for key in ("intact", "short", "missing")
        )
    shows = control == "a hit" and others != ["a hit", "a hit"]
    print(f"With LMCache {version('lmcache')}, the bug {'shows' if shows else 'does not show'}.")
    sys.exit(0 if shows else 1)
