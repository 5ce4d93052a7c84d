"""Measures kvref's offload and onboard bandwidth, beside one contiguous pinned copy."""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median

import torch

import kvref

BLOCK = 16
LAYERS = [kvref.Layer(heads=8, head_dim=128)] * 32
PAGE_BYTES = 2 * BLOCK * sum(layer.elements_per_slot for layer in LAYERS)
TARGET = 0.8


def scattered_request(device: str, pages: int) -> kvref.KVCacheManager:
    """Request 0 has every other page of the device, as two requests that grow together do."""
    cache = {
        "tokens_per_block": BLOCK,
        "max_tokens": 2 * pages * BLOCK,
        "host_cache_size": pages * PAGE_BYTES,
        "enable_block_reuse": False,
    }
    manager = kvref.KVCacheManager({"kv_cache_config": cache}, LAYERS, device=device)
    for name in (0, 1):
        manager.admit(name, range(pages * BLOCK - 1))
    for _ in range(pages):
        manager.computed(manager.reserve({0: BLOCK, 1: BLOCK}))
    manager.append({0: 0})
    return manager


def measure(device: str, pages: int, rounds: int) -> dict[str, float]:
    """Bytes a second, as the median of interleaved rounds after a first that warms up."""
    manager = scattered_request(device, pages)
    on_gpu = manager.storage.device.type == "cuda"
    here = torch.zeros(pages * PAGE_BYTES, dtype=torch.uint8, device=device)
    host = torch.zeros(pages * PAGE_BYTES, dtype=torch.uint8, pin_memory=on_gpu)

    def offload() -> None:
        manager.suspend(0)
        manager.computed(manager.reserve({}))

    moves: dict[str, Callable[[], object]] = {
        "offload": offload,
        "onboard": lambda: manager.revert(manager.reserve({0: 1})),
        "contiguous offload": lambda: host.copy_(here, non_blocking=True),
        "contiguous onboard": lambda: here.copy_(host, non_blocking=True),
    }
    seconds = defaultdict(list)
    for _ in range(rounds + 1):
        for name, move in moves.items():
            start = time.perf_counter()
            move()
            if on_gpu:
                torch.cuda.synchronize(device)
            seconds[name].append(time.perf_counter() - start)
    return {name: pages * PAGE_BYTES / median(times[1:]) for name, times in seconds.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--pages", type=int, default=512, help="of 2 MiB, as Llama 3 8B's are")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    try:
        rates = measure(arguments.device, arguments.pages, arguments.rounds)
    except kvref.KVCacheError as error:
        print(error, file=sys.stderr)
        return 2
    for name in ("offload", "onboard"):
        ours, plain = rates[name], rates[f"contiguous {name}"]
        print(
            f"{name} on {arguments.device}: {ours / 1e9:.1f} GB/s, {ours / plain:.0%} of one "
            f"contiguous copy's {plain / 1e9:.1f} GB/s (target on a GPU: {TARGET:.0%})"
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
