"""Shows, with LMDeploy's calls alone, that blocks used within one second count as equally old.

`access_time` is an array of integers, and is given `time.perf_counter()`. Eviction breaks the ties
by the address of each node.
"""

# mypy: disable-error-code="import-not-found, import-untyped"

import sys
import time

from _server import verdict
from lmdeploy.pytorch.paging.block_manager.base_block_manager import LogicalAllocator

if __name__ == "__main__":
    allocator, stamps = LogicalAllocator(num_cpu_blocks=0, num_gpu_blocks=5), []
    for _ in range(5):
        stamps += allocator.get_access_time(allocator.allocate(1)).tolist()
        time.sleep(0.1)
    print(f"blocks that were used 0.1 s apart are stamped {stamps}")
    sys.exit(verdict(len(set(stamps)) < len(stamps)))
