"""How kvref's time per operation changes when one thing grows tenfold, and whether memory grows.

The exit status is 1 if an operation takes more than twice as long for each unit of its work, or if
memory is not flat.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from resource import RUSAGE_SELF, getrusage
from statistics import median
from time import perf_counter_ns, process_time
from typing import Any

import numpy as np

import kvref

BLOCK = 16
PROMPT = 256
ROUNDS = 20
_random = np.random.default_rng(0)
_names = count()


class Server:
    """A manager that has served `cached` prompts, which share their first `prefix` tokens."""

    def __init__(self, pool: int, cached: int, *, prefix: int = 0, chats: bool = False) -> None:
        reuse = {"policy": "per_conversation" if chats else "all_reusable"}
        cache = {"tokens_per_block": BLOCK, "max_tokens": pool, "block_reuse_config": reuse}
        layers = [kvref.Layer()]
        if chats:
            layers.append(kvref.Layer(kvref.SlidingWindow(64)))
        self.manager = kvref.KVCacheManager({"kv_cache_config": cache}, layers, tensors=False)
        self._prefix = list(range(prefix))
        for _ in range(cached):
            self.serve()

    def new_prompt(self) -> list[int]:
        return [*self._prefix, *_random.integers(2**17, size=PROMPT).tolist()]

    def prefill(self, name: object, prompt: list[int]) -> None:
        self.manager.admit(name, prompt, conversation=f"chat-{next(_names)}")
        self.manager.computed(self.manager.reserve({name: len(prompt)}))

    def decode(self, names: range) -> None:
        self.manager.append(dict.fromkeys(names, 7))
        self.manager.computed(self.manager.reserve(dict.fromkeys(names, 1)))

    def serve(self) -> None:
        self.prefill("filler", self.new_prompt())
        self.manager.release("filler")


GROWTHS: dict[str, Callable[[int], Server]] = {
    "A full pool, of 1M and 10M tokens": lambda n: Server(n * 2**20, n * 2**20 // PROMPT),
    "Cached prompts in a pool of 16M, 4,000 and 40,000": lambda n: Server(2**24, n * 4000),
    "Children of one node, 4,000 and 40,000": lambda n: Server(2**24, n * 4000, prefix=1024),
    "Open conversations, 10,000 and 100,000": lambda n: Server(2**25, n * 10_000, chats=True),
}


def manager_of(*kinds: Any, **settings: int) -> kvref.KVCacheManager:
    cache = {"tokens_per_block": BLOCK, "max_tokens": 2**21, **settings}
    layers = [kvref.Layer(), *map(kvref.Layer, kinds)]
    return kvref.KVCacheManager({"kv_cache_config": cache}, layers, tensors=False)


def identical_prompts(requests: int) -> float:
    manager, start = manager_of(), process_time()
    for name in range(requests):
        manager.admit(name, range(100))
    manager.computed(manager.reserve(dict.fromkeys(range(requests), 100)))
    for name in range(requests):
        manager.release(name)
    return (process_time() - start) / requests


def prompt_with_events(length: int) -> float:
    manager, start = manager_of(event_buffer_max_size=1024), process_time()
    manager.admit("long", np.arange(length))
    while (step := manager.reserve({"long": 512})).granted:
        manager.computed(step)
    return (process_time() - start) / length


def window_decode(context: int) -> float:
    """Each block is committed before the window leaves it."""
    manager = manager_of(kvref.SlidingWindow(64))
    manager.admit("long", np.arange(context))
    manager.computed(manager.reserve({"long": context}))
    rows, start = manager.rows(["long"]), process_time()
    for _ in range(200 * BLOCK):
        manager.computed(manager.step(rows, sampled=[7]))
    return process_time() - start


def deep_tree(depth: int) -> float:
    """Another prompt branches off after each block, so that every block is a node."""
    manager, trunk = manager_of(), np.arange(depth * BLOCK)
    for blocks in range(depth, 0, -1):
        manager.admit("branch", np.append(trunk[: blocks * BLOCK], [2**30] * BLOCK))
        manager.computed(manager.reserve({"branch": 2**30}))
        manager.release("branch")
    start = process_time()
    for _ in range(ROUNDS):
        manager.admit("trunk", np.append(trunk, _random.integers(2**17, size=BLOCK)))
        manager.computed(manager.reserve({"trunk": BLOCK}))
        manager.release("trunk")
    return (process_time() - start) / depth


JOBS: dict[str, tuple[Callable[[int], float], int]] = {
    "Identical prompts in one batch, 1,000 and 10,000, for each": (identical_prompts, 1000),
    "Events on a prompt of 100,000 and 1M tokens, for each token": (prompt_with_events, 100_000),
    "A window model's decode step, after 100,000 and 1M tokens": (window_decode, 100_000),
    "A hit in a tree 500 and 5,000 deep, for each block": (deep_tree, 500),
}
"""Each returns its time for a unit of work, given a size."""


def take_turn(server: Server, samples: dict[str, list[int]]) -> None:
    def timed(operation: str, call: Callable[..., Any], *arguments: object) -> None:
        start = perf_counter_ns()
        call(*arguments)
        samples[operation].append(perf_counter_ns() - start)

    manager, names = server.manager, range(BLOCK)
    for name in names:
        prompt = server.new_prompt()
        timed("cold", server.prefill, name, prompt)
        timed("release", manager.release, name)
        timed("probe", manager.probe_reuse, None, prompt)
        timed("cached", server.prefill, name, prompt + [7] * name)
    for _ in range(BLOCK):
        timed("decode", server.decode, names)
    for name in names:
        manager.release(name)


def slowdowns(build: Callable[[int], Server]) -> dict[str, float]:
    small: dict[str, list[int]] = defaultdict(list)
    large: dict[str, list[int]] = defaultdict(list)
    servers = [(build(1), small), (build(10), large)]
    for _ in range(ROUNDS):
        for server, samples in servers:
            take_turn(server, samples)
    return {operation: median(large[operation]) / median(small[operation]) for operation in small}


def slowdown_of(job: Callable[[int], float], size: int) -> float:
    """The sizes take turns, as a machine's own speed may change by more than the limit."""
    return median(job(10 * size) / job(size) for _ in range(3))


def footprints(requests: int) -> list[int]:
    """The peak resident KiB after each tenth of the requests. Each abandons a conversation."""
    server, peaks = Server(2**16, 0, prefix=64, chats=True), []
    for _ in range(10):
        for _ in range(requests // 10):
            server.serve()
        peaks.append(getrusage(RUSAGE_SELF).ru_maxrss)
    return peaks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000, help="for the memory check")
    requests = parser.parse_args().requests
    peaks = footprints(requests)  # First, while this process has had no other manager.
    print(f"Peak resident KiB after each tenth of {requests:,} requests: {peaks}")
    worst = 0.0
    for what, build in GROWTHS.items():
        ratios = slowdowns(build)
        print(f"{what}: {', '.join(f'{name} {ratio:.2f}x' for name, ratio in ratios.items())}")
        worst = max(worst, *ratios.values())
    for what, (job, size) in JOBS.items():
        ratio = slowdown_of(job, size)
        print(f"{what}: {ratio:.2f}x")
        worst = max(worst, ratio)
    return int(worst > 2 or peaks[-1] > 1.05 * peaks[0])


if __name__ == "__main__":
    sys.exit(main())
