"""Holds a manager's pools to its budget in bytes."""

from collections.abc import Iterator

from kvconform.driver.errors import Violation
from kvconform.protocol import Layout, Setup


def violations_of_budget(layout: Layout, setup: Setup) -> Iterator[Violation]:
    for index, group in enumerate(layout.groups):
        tokens = group.tokens_per_block or setup.tokens_per_block
        needed = sum(setup.layer_bytes(setup.layers[layer], tokens) for layer in group.layers)
        page = layout.pools[group.pool].page_bytes
        sizes = {"expected": f"{needed} bytes", "found": f"{page} bytes"}
        if page < needed:
            yield Violation(
                "BYTE-1", f"a page of group {index} is too small for its layers", **sizes
            )
        elif 4 * (page - needed) > page:
            yield Violation("BYTE-3", f"much of each page of group {index} is padding", **sizes)

    pools = [pool for pool in layout.pools if pool.tier == "device"]
    taken = sum((pool.pages + pool.reserved) * pool.page_bytes for pool in pools)
    budget = min(setup.rank_bytes)
    least = budget - budget // 10 - sum(pool.page_bytes for pool in pools)
    sizes = {"expected": f"from {least} to {budget} bytes", "found": f"{taken} bytes"}
    if budget < taken <= max(setup.rank_bytes):
        yield Violation("BYTE-4", "the pools fit only the rank that has more memory", **sizes)
    elif taken > budget:
        yield Violation("BYTE-1", "the pools take more memory than they were given", **sizes)
    elif taken < least:
        yield Violation("BYTE-2", "the pools leave much of their memory unused", **sizes)
