"""Drives nano-vllm's `Scheduler`, which picks its own batches within the budget that is wanted.

Options: `checkout=PATH`, and `block=N` to run at that block size alone.
"""

import subprocess
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np
from _nanovllm import UNLIMITED, add, load, new_scheduler

from kvconform import protocol as kv

BLOCK_SIZES = [2, 4, 16]
PLACEHOLDER = 0


class Adapter:
    """nano-vllm takes a step's result with its sampled token, and decodes every running request.

    The suite samples later, or never. So a step is reported with a placeholder token, and its
    request stays out of the running queue until `append` has put the real one in its place.
    """

    traits = kv.Traits(reuses_generated=True)

    def __init__(self, setup: kv.Setup) -> None:
        self.nano = load(setup.options["checkout"])
        self.size, self.layers = setup.tokens_per_block, range(len(setup.layers))
        self.scheduler = new_scheduler(self.nano, setup.blocks, self.size)
        self.manager = self.scheduler.block_manager
        self.live: dict[str, Any] = {}
        self.idle: set[Any] = set()
        self.is_prefill = False

    def layout(self) -> kv.Layout:
        pool = kv.Pool(len(self.manager.blocks), slots_per_page=self.size)
        return kv.Layout(self.size, [pool], [kv.Group(self.layers)], self.traits)

    def admit(self, request: kv.Request) -> kv.Admission:
        self.live[request.id] = add(self.nano, self.scheduler, request.tokens, UNLIMITED)
        return kv.Admission.QUEUED

    def append(self, sampled: Mapping[str, int]) -> None:
        for request, token in sampled.items():
            seq = self.live[request]
            seq.token_ids[-1] = seq.last_token = token
            self.idle.remove(seq)
            self.scheduler.running.append(seq)

    def reserve(self, wanted: Mapping[str, int]) -> kv.Reservation:
        if not wanted:
            return kv.Reservation({})
        names = {seq: request for request, seq in self.live.items()}
        running = list(self.scheduler.running)
        self.scheduler.max_num_batched_tokens = sum(wanted.values())
        granted = {names[seq]: self.positions(seq) for seq in self.schedule()}
        return kv.Reservation(granted, [names[seq] for seq in running if not seq.block_table])

    def schedule(self) -> list[Any]:
        try:
            batch, self.is_prefill = self.scheduler.schedule()
        except AssertionError as error:
            # An empty batch is nano-vllm's fault only if it could see every request.
            line = traceback.extract_tb(error.__traceback__)[-1].line
            if not (self.idle and line == "assert scheduled_seqs"):
                raise
            return []
        return list(batch)

    def positions(self, seq: Any) -> range:
        """The positions that `ModelRunner` computes for this sequence."""
        start = seq.num_cached_tokens if self.is_prefill else len(seq) - 1
        return range(start, start + seq.num_scheduled_tokens)

    def slots(self, request: str, group: int, start: int, stop: int) -> Any:
        blocks, offsets = np.divmod(np.arange(start, stop), self.size)
        return np.array(self.live[request].block_table, int)[blocks] * self.size + offsets

    def computed(self, granted: Mapping[str, range]) -> None:
        batch = [self.live[request] for request in granted]
        self.scheduler.postprocess(batch, [PLACEHOLDER] * len(batch), self.is_prefill)
        for seq in batch:
            if seq in self.scheduler.running:
                self.scheduler.running.remove(seq)
                self.idle.add(seq)

    def release(self, request: str, reason: kv.Reason) -> None:
        """What `postprocess` does after a last token. nano-vllm has no other way to end one."""
        seq = self.live.pop(request)
        self.manager.deallocate(seq)
        for place in (self.scheduler.waiting, self.scheduler.running, self.idle):
            if seq in place:
                place.remove(seq)

    def usage(self) -> list[kv.Usage]:
        used, unused = self.manager.used_block_ids, len(self.manager.free_block_ids)
        cached = len(set(self.manager.hash_to_block_id.values()) - used)
        return [kv.Usage(in_use=len(used), cached=cached, free=unused - cached)]

    def close(self) -> None:
        """The scheduler holds only Python objects, so there is nothing to free."""


class Implementation:
    def declare(self, options: Mapping[str, str]) -> kv.Declaration:
        if options.keys() - {"block"} != {"checkout"}:
            raise ValueError("pass --impl-option checkout=PATH, and optionally block=N")
        load(options["checkout"])
        describe = ["git", "-C", options["checkout"], "describe", "--always", "--dirty"]
        return kv.Declaration(
            name="nano-vllm",
            version=subprocess.check_output(describe, text=True).strip(),
            capabilities={kv.Capability.REUSE},
            block_sizes=[int(options["block"])] if "block" in options else BLOCK_SIZES,
            warnings=["nano-vllm's Config, which takes only multiples of 256, is not used."],
        )

    def create(self, setup: kv.Setup) -> kv.Manager:
        return Adapter(setup)


kvconform_implementation: kv.Implementation = Implementation()
