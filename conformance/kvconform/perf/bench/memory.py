"""The host memory that a full cache takes, as the C allocator sees it.

That covers Python, NumPy, torch and Rust alike, in a process in which Python uses `malloc` for
everything. So this module is also run as a program.
"""

import ctypes
import gc
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from functools import partial

from kvconform.driver.errors import NoVerdict
from kvconform.gate.subjects import load_subject
from kvconform.perf.bench.caches import full_cache

_WARM_UP_TOKENS = 4096
_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo2(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _FIELDS.split()]


def bytes_per_block(
    impl: str, block_sizes: Sequence[int], pool: int, fill_tokens: int
) -> dict[int, int]:
    """The host bytes of a cached block, by block size. Empty without glibc 2.33 or later."""
    if not hasattr(ctypes.CDLL(None), "mallinfo2"):
        return {}
    child = subprocess.run(
        [sys.executable, "-m", __name__, impl, str(pool), str(fill_tokens), *map(str, block_sizes)],
        env=os.environ | {"PYTHONMALLOC": "malloc"},
        capture_output=True,
        text=True,
        check=False,
    )
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        raise NoVerdict(f"the memory of {impl} could not be measured: {cause}")
    return dict(zip(block_sizes, json.loads(child.stdout.splitlines()[-1]), strict=True))


def _in_use() -> int:
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _Mallinfo2
    info = mallinfo2()
    return int(info.uordblks + info.hblkhd)


def _measure(impl: str, pool: int, fill_tokens: int, block: int) -> int:
    subject = load_subject(impl)
    filled = partial(
        full_cache, subject, block, fill_tokens=fill_tokens, longest=fill_tokens + 1, requests=1
    )
    # A first cache takes the allocations that happen only once, such as those of imports.
    filled(max(_WARM_UP_TOKENS, 2 * fill_tokens))
    before = _in_use()
    cache = filled(pool)
    on_device: int = getattr(cache, "device_bytes_per_token", 0)
    return (_in_use() - before) * block // pool - on_device * block


if __name__ == "__main__":
    name, capacity, fill, *sizes = sys.argv[1:]
    measured = [_measure(name, int(capacity), int(fill), int(size)) for size in sizes]
    print(f"\n{json.dumps(measured)}")
