"""Reads the fingerprints in the pages that a manager lists as cached."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import repeat

import numpy as np

from kvconform.driver.backend import Backend
from kvconform.driver.fingerprints import plane_mask
from kvconform.driver.memory import BackendMemory, SuiteMemory
from kvconform.driver.state import Listed
from kvconform.driver.validation import malformed
from kvconform.protocol import CachedPage


def fingerprints_in(
    pages: Sequence[CachedPage],
    backend: Backend,
    memory: SuiteMemory | BackendMemory,
    unwritten: Collection[tuple[int, int]],
) -> Listed:
    """Read the listed pages, except the `unwritten` ones, which are given by pool and number."""
    groups, pools = backend.layout.groups, backend.layout.pools
    slots: dict[tuple[int, int], list[int]] = defaultdict(list)
    for page in pages:
        if page.group >= len(groups):
            raise malformed("cached_pages", f"a group below {len(groups)}", page)
        pool = page.pool
        if pool >= len(backend.slot_counts) or page.slot + page.count > backend.slot_counts[pool]:
            raise malformed("cached_pages", "pages that lie within their pools", page)
        if not unwritten or (pool, page.slot // pools[pool].slots_per_page) not in unwritten:
            slots[page.group, pool] += range(page.slot, page.slot + page.count)

    listed: list[dict[int, tuple[int, int]]] = [{} for _ in groups]
    for (group, pool), in_pool in slots.items():
        if in_pool:
            bits = memory.read_pool(group, pool, np.array(in_pool, np.int64))
            values = (bits ^ plane_mask(*memory.planes[group][0])).tolist()
            places = zip(repeat(pool), in_pool)
            listed[group].update(zip(values, places, strict=True))
    return listed
