"""Drives mini-sglang's `CacheManager`, radix cache and `PrefillAdder` as its `Scheduler` does.

Options: `checkout=PATH`, and `block=N` to run at that page size alone.
"""

import subprocess
from collections.abc import Mapping
from math import ceil
from typing import Any

import torch
from _minisglang import load, new_managers

from kvconform import protocol as kv

MAX_REQUESTS = 512


class Adapter:
    """mini-sglang never preempts: it admits a request only if its `max_tokens` will fit too.

    This adapter does not declare `max_tokens`, so it is not told how long a request will get.
    Nothing is set aside for later steps, and a request waits whenever `available_size` does not
    cover its next one.
    """

    traits = kv.Traits(publishes="prefilled", reuses_generated=True, eviction="leaf_lru")

    def __init__(self, setup: kv.Setup) -> None:
        self.mini = load(setup.options["checkout"])
        self.size, self.layers = setup.tokens_per_block, range(len(setup.layers))
        self.cache, self.table = new_managers(self.mini, setup.blocks, self.size, MAX_REQUESTS)
        self.prompts: dict[str, Any] = {}
        """The `PendingReq` of each request whose prefill has not ended."""
        self.reqs: dict[str, Any] = {}
        """The latest `Req` of each request that has been granted tokens."""

    def layout(self) -> kv.Layout:
        pool = kv.Pool(self.cache.num_pages, slots_per_page=self.size)
        return kv.Layout(self.size, [pool], [kv.Group(self.layers)], self.traits)

    def admit(self, request: kv.Request) -> kv.Admission:
        tokens = torch.tensor(request.tokens, dtype=torch.int32)
        params = self.mini.core.SamplingParams(max_tokens=0)
        self.prompts[request.id] = self.mini.prefill.PendingReq(request.id, tokens, params)
        return kv.Admission.QUEUED

    def append(self, sampled: Mapping[str, int]) -> None:
        for request, token in sampled.items():
            self.reqs[request].append_host(torch.tensor([token], dtype=torch.int32))

    def reserve(self, wanted: Mapping[str, int]) -> kv.Reservation:
        granted, reserved = {}, 0
        for request, count in wanted.items():
            if req := self.next_req(request, count, reserved):
                self.reqs[request] = req
                granted[request] = range(req.cached_len, req.device_len)
                reserved += self.growth(req.cached_len, req.extend_len)
        self.cache.allocate_paged([self.reqs[request] for request in granted])
        return kv.Reservation(granted)

    def next_req(self, request: str, count: int, reserved: int) -> Any:
        """The request's part of a batch that needs `reserved` slots so far, or `None`."""
        req = self.reqs.get(request)
        if req and reserved + self.growth(req.cached_len, count) > self.cache.available_size:
            return None
        if prompt := self.prompts.get(request):
            prompt.chunked_req = req
            adder = self.mini.prefill.PrefillAdder(count, reserved, self.cache, self.table)
            return adder.try_add_one(prompt)
        return req

    def growth(self, length: int, count: int) -> int:
        """The slots of the pages that `count` more tokens add."""
        return (ceil((length + count) / self.size) - ceil(length / self.size)) * self.size

    def slots(self, request: str, group: int, start: int, stop: int) -> Any:
        return self.table.page_table[self.reqs[request].table_idx, start:stop].numpy()

    def computed(self, granted: Mapping[str, range]) -> None:
        with self.cache.lazy_free_region():
            for request in granted:
                req = self.reqs[request]
                req.complete_one()
                if request in self.prompts and not isinstance(req, self.mini.prefill.ChunkedReq):
                    del self.prompts[request]
                    self.cache.cache_req(req, finished=False)

    def release(self, request: str, reason: kv.Reason) -> None:
        self.prompts.pop(request, None)
        if req := self.reqs.pop(request, None):
            self.table.free(req.table_idx)
            self.cache.cache_req(req, finished=True)

    def usage(self) -> list[kv.Usage]:
        free = len(self.cache.free_slots)
        cached = self.cache.prefix_cache.size_info.evictable_size // self.size
        return [kv.Usage(in_use=self.cache.num_pages - cached - free, cached=cached, free=free)]

    def close(self) -> None:
        """The managers hold only CPU tensors, so there is nothing to free."""


class Implementation:
    def declare(self, options: Mapping[str, str]) -> kv.Declaration:
        if options.keys() - {"block"} != {"checkout"}:
            raise ValueError("pass --impl-option checkout=PATH, and optionally block=N")
        load(options["checkout"])
        describe = ["git", "-C", options["checkout"], "describe", "--always", "--dirty"]
        return kv.Declaration(
            name="mini-sglang",
            version=subprocess.check_output(describe, text=True).strip(),
            capabilities={kv.Capability.REUSE},
            block_sizes=[int(options["block"])] if "block" in options else None,
            warnings=["The compiled key comparison is replaced, and no memory is pinned."],
        )

    def create(self, setup: kv.Setup) -> kv.Manager:
        return Adapter(setup)


kvconform_implementation: kv.Implementation = Implementation()
