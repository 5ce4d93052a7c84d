"""Shows, with mini-sglang's calls alone, that a running request reads pages that were freed.

After a prefill, `cache_req` frees the request's pages for tokens that the radix cache already has.
It leaves them in the request's row of the page table, so the request goes on to read whatever
their next owner writes. Two equal prompts in one batch are enough.

Takes the path of a checkout, and exits with 0 while the bug shows.
"""

import sys
from typing import Any

import torch
from _minisglang import load, new_managers


def pages_of_both_bob_and_carol(checkout: str) -> set[int]:
    mini = load(checkout)
    cache, table = new_managers(mini, pages=20, size=1, rows=3)
    decoding = mini.decode.DecodeManager(page_size=1)
    prefilling = mini.prefill.PrefillManager(cache, table, decoding)

    def prefill(*prompts: list[int]) -> list[Any]:
        """One round of `Scheduler.normal_loop`."""
        params = mini.core.SamplingParams(max_tokens=2)
        for prompt in prompts:
            prefilling.pending_list.append(mini.prefill.PendingReq(0, torch.tensor(prompt), params))
        batch = prefilling.schedule_next_batch(prefill_budget=8192)
        cache.allocate_paged(batch.reqs)
        with cache.lazy_free_region():
            for req in batch.reqs:
                req.complete_one()
                cache.cache_req(req, finished=False)
        decoding.filter_reqs(batch.reqs)
        return list(batch.reqs)

    def pages(req: Any) -> set[int]:
        return set(table.page_table[req.table_idx, : req.cached_len].tolist())

    _, bob = prefill([1] * 6, [1] * 6)
    (carol,) = prefill([2] * 10)
    both = pages(bob) & pages(carol)
    print(f"bob reads {sorted(pages(bob))}, and carol has written {sorted(both)} of them")
    return both


if __name__ == "__main__":
    sys.exit(0 if pages_of_both_bob_and_carol(sys.argv[1]) else "The bug is gone.")
