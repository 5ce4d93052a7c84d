"""Measures kvref's moves between the device and the host. On a GPU, exits 1 below a target."""

import argparse
import random
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from statistics import median

import numpy as np
import torch

import kvref

BLOCK = 16
MIN_BANDWIDTH = 0.8
MAX_SLOWDOWN = 0.05
DEVICE_PAGES, HOST_PAGES = 4096, 8192
CONVERSATIONS, RUNNING, TURNS = 64, 12, 6
WIDTH, OUTPUTS_PER_INPUT = 4096, 13
"""A layer of Llama 3 8B has this many weights, and so about one such product's work."""

Steps = list[list[kvref.Copy]]


def make(layers: Sequence[kvref.Layer], device: str | None) -> kvref.KVCacheManager:
    page_bytes = 2 * BLOCK * sum(layer.elements_per_slot for layer in layers)
    cache = {
        "tokens_per_block": BLOCK,
        "max_tokens": DEVICE_PAGES * BLOCK,
        "host_cache_size": HOST_PAGES * page_bytes,
    }
    llm_args = {"kv_cache_config": cache}
    return kvref.KVCacheManager(llm_args, layers, device=device, tensors=device is not None)


def chat_churn() -> tuple[Steps, Steps]:
    """The offloads and onboards of each step, while conversations take turns in a short pool."""
    manager, rng = make([kvref.Layer()], None), random.Random(0)
    histories: list[list[int]] = [[] for _ in range(CONVERSATIONS)]
    turns = deque(name for _ in range(TURNS) for name in range(CONVERSATIONS))
    ends: dict[int, int] = {}
    offloads, onboards = [], []
    while turns or ends:
        if turns and len(ends) < RUNNING and turns[0] not in ends:
            tokens = histories[name := turns.popleft()]
            tokens += rng.choices(range(50_000), k=rng.randint(100, 600))
            ends[name] = len(tokens) + rng.randint(50, 250)
            manager.admit(name, tokens)
        step = manager.reserve({name: len(histories[name]) for name in ends})
        manager.computed(step)
        offloads.append([copy for copy in step.copies if copy.targets[0] >= DEVICE_PAGES])
        onboards.append([copy for copy in step.copies if copy.sources[0] >= DEVICE_PAGES])
        for name in step.granted:
            if len(histories[name]) == ends[name]:
                manager.release(name)
                del ends[name]
            else:
                histories[name].append(rng.randrange(50_000))
                manager.append({name: histories[name][-1]})
    # The second half has met a full and fragmented host tier.
    return offloads[len(offloads) // 2 :], onboards[len(onboards) // 2 :]


def seconds(
    works: Mapping[str, Callable[[], object]], device: str, rounds: int
) -> dict[str, float]:
    """The median of interleaved rounds, after a first that warms up."""
    times = defaultdict(list)
    for _ in range(rounds + 1):
        for name, work in works.items():
            start = time.perf_counter()
            work()
            if device != "cpu":
                torch.cuda.synchronize(device)
            times[name].append(time.perf_counter() - start)
    return {name: median(taken[1:]) for name, taken in times.items()}


def bandwidth(manager: kvref.KVCacheManager, way: str, steps: Steps, rounds: int) -> bool:
    storage, device = manager.storage, str(manager.storage.device)
    here = storage.rows(0)[:512]
    host = torch.empty(here.shape, dtype=here.dtype, pin_memory=here.is_cuda)
    source, target = (here, host) if way == "offload" else (host, here)

    def replay() -> None:
        for copies in steps:
            storage.run(copies)

    works = {"ours": replay, "plain": lambda: target.copy_(source, non_blocking=True)}
    taken = seconds(works, device, rounds)
    pages = sum(len(copy.sources) for copies in steps for copy in copies)
    ours, plain = pages * here[0].nbytes / taken["ours"], here.nbytes / taken["plain"]
    print(
        f"{way} of {pages} pages under chat churn: {ours / 1e9:.1f} GB/s, {ours / plain:.0%} of "
        f"a contiguous pinned copy's {plain / 1e9:.1f} GB/s (target: {MIN_BANDWIDTH:.0%})"
    )
    return ours >= MIN_BANDWIDTH * plain


def slowdown(manager: kvref.KVCacheManager, layers: int, tokens: int, rounds: int) -> bool:
    """Steps of matrix products, each of which first evicts as many pages as it fills."""
    storage, rng, count = manager.storage, np.random.default_rng(0), tokens // BLOCK
    width = WIDTH if storage.device.type == "cuda" else 2
    weights, inputs = (
        torch.randn(rows, width, dtype=torch.bfloat16, device=storage.device)
        for rows in (OUTPUTS_PER_INPUT * width, tokens)
    )
    sources, targets = (
        rng.permutation(np.arange(start, stop, dtype=np.int32))[: 8 * count].reshape(8, count)
        for start, stop in pairwise([0, DEVICE_PAGES, DEVICE_PAGES + HOST_PAGES])
    )
    scattered = [kvref.Copy(0, *rows) for rows in zip(sources, targets, strict=True)]

    def serve(offloads: bool) -> None:
        for copy in scattered:
            storage.run([copy] * offloads)
            for _ in range(layers):
                torch.mm(inputs, weights.T)

    works = {"alone": lambda: serve(False), "beside": lambda: serve(True)}
    taken = seconds(works, str(storage.device), rounds)
    slower = taken["beside"] / taken["alone"] - 1
    print(
        f"step of {tokens} tokens, {taken['alone'] / len(scattered) * 1e3:.1f} ms: {slower:+.1%} "
        f"beside the offload of {count} pages (target: under {MAX_SLOWDOWN:.0%})"
    )
    return slower < MAX_SLOWDOWN


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--heads", type=int, default=8, help="Llama 3 8B's make pages of 2 MiB")
    parser.add_argument("--head-dim", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    layers = [kvref.Layer(heads=arguments.heads, head_dim=arguments.head_dim)] * arguments.layers
    try:
        manager = make(layers, arguments.device)
    except kvref.KVCacheError as error:
        print(error, file=sys.stderr)
        return 2
    manager.storage.rows(0).random_(0, 256)
    ways = zip(("offload", "onboard"), chat_churn(), strict=True)
    met = [bandwidth(manager, way, steps, arguments.rounds) for way, steps in ways]
    met += [slowdown(manager, len(layers), tokens, arguments.rounds) for tokens in (256, 4096)]
    return int(manager.storage.device.type == "cuda" and not all(met))


if __name__ == "__main__":
    sys.exit(main())
