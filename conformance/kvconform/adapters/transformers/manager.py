"""Drives transformers' scheduler and `update_batch`, on the suite's batches.

Full and sliding layers draw sectors from one pool, and cut them into blocks of different sizes.
So the protocol's page is a sector, and its slot is transformers' own index of a row.
"""

import itertools
import sys
from collections import deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor
from transformers.generation.continuous_batching.requests import (
    TMP_TOKEN_ID,
    RequestState,
    RequestStatus,
)
from transformers.generation.continuous_batching.scheduler import FIFOScheduler

from kvconform import protocol
from kvconform.adapters.transformers.cache import ROW_BYTES, new_cache


class _Step(NamedTuple):
    future: Any
    span: range


class CacheDriver:
    def __init__(self, setup: protocol.Setup) -> None:
        self._cache = new_cache(setup)
        self._allocators = list(self._cache.cache_allocators.values())
        self._scheduler = FIFOScheduler(self._cache, safety_margin=0, max_requests_per_batch=1)
        self._states: dict[str, Any] = {}
        self._sampled: dict[str, list[int]] = {}
        """By transformers' id. It wants each with its step, which is before the suite tells it."""
        self._serial = itertools.count()
        self._batches: deque[dict[str, _Step]] = deque()
        """Reserved and not yet run. There are two under asynchronous batching."""
        self._fingerprints = {
            (layer, plane): rows.numpy().view(np.uint64)[:, 0, 0]
            for allocator in self._allocators
            for layer, planes in allocator._kv_token_views.items()
            for plane, rows in enumerate(planes)
        }

    def layout(self) -> protocol.Layout:
        pool, rows = self._cache.pool, self._cache.bytes_per_sector // ROW_BYTES
        return protocol.Layout(
            self._allocators[0].tokens_per_page,
            [protocol.Pool(pool.num_sectors, rows, reserved=pool.num_reserved_sectors)],
            [
                protocol.Group(a.layer_indices, ring=a.layer_type == "sliding_attention")
                for a in self._allocators
            ],
            protocol.Traits(
                reuses_generated=True, retention="unspecified", keeps_preempted=False, quirks=()
            ),
        )

    def admit(self, request: protocol.Request) -> protocol.Admission:
        # The suite may use an id again while a step of its last owner is pending.
        unique = f"{request.id}#{next(self._serial)}"
        self._states[request.id] = RequestState(unique, list(request.tokens), max_new_tokens=None)
        self._scheduler.add_waiting_request(self._states[request.id])
        self._sampled[unique] = []
        return protocol.Admission.QUEUED

    def append(self, sampled: Mapping[str, int]) -> None:
        for name, token in sampled.items():
            state = self._states[name]
            tokens = self._sampled[state.request_id]
            if len(tokens) < len(state.generated_tokens):
                state.generated_tokens[len(tokens)] = token
            tokens.append(token)

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        """Evicts where `prepare_next_batch` does. Whom to preempt is left to the suite."""
        batch = self._schedule(wanted)
        if wanted and not batch and self._cache.evict_cached_blocks():
            batch = self._schedule(wanted)
        left_out = [self._states[name] for name in wanted if name not in batch]
        if any(state.status != RequestStatus.PENDING for state in left_out):
            self._cache.evict_cached_blocks()
        self._batches.append(batch)
        return protocol.Reservation({name: step.span for name, step in batch.items()})

    def _schedule(self, wanted: Mapping[str, int]) -> dict[str, _Step]:
        """One candidate at a time, so that each has a token budget of its own."""
        batch, started = {}, set[str]()
        for name, count in wanted.items():
            state = self._states[name]
            for future in self._scheduler._process_candidates([state], count, sys.maxsize, started)[
                0
            ]:
                # The inputs move a request on as they are built.
                start, state.position_offset = (
                    state.position_offset,
                    state.position_offset + future.query_length,
                )
                if future.has_new_token:
                    state.tokens_to_process = [TMP_TOKEN_ID]
                batch[name] = _Step(future, range(start, state.position_offset))
        self._scheduler._cleanup_waiting_queue(started)
        return batch

    def slots(self, request: str, group: int, start: int, stop: int) -> list[int]:
        """A step's own positions come from its write indices, and earlier ones from its reads."""
        allocator, state = self._allocators[group], self._states[request]
        steps = (batch[request] for batch in self._batches if request in batch)
        span = next((step.span for step in steps if step.future.state is state), None)
        past = span.start if span else state.current_len()
        indices: list[int] = allocator.get_read_indices(state.request_id, past, 0)
        first = past - len(indices)
        if span:
            indices += allocator.get_write_indices(state.request_id, past, len(span))
        return indices[start - first : stop - first] if start >= first else []

    def computed(self, granted: Mapping[str, range]) -> None:
        futures = [step.future for step in self._batches.popleft().values()]
        tokens = [self._next_token(future.state) for future in futures if future.has_new_token]
        outputs = SimpleNamespace(prepare_batch_update=lambda: (futures, tokens, None))
        processor = SimpleNamespace(
            cache=self._cache,
            scheduler=self._scheduler,
            inputs_and_outputs=outputs,
            use_async_batching=True,
        )
        ContinuousBatchProcessor.update_batch(processor)

    def _next_token(self, state: Any) -> int:
        """0 stands in for one that `append` has yet to bring."""
        return next(iter(self._sampled[state.request_id][len(state.generated_tokens) :]), 0)

    def release(self, request: str, reason: protocol.Reason) -> None:
        state, scheduler = self._states.pop(request), self._scheduler
        if reason == "aborted" or state.status == RequestStatus.PENDING:
            scheduler.set_request_cancellation(state.request_id)
            scheduler.clear_cancelled_requests()
            return
        # Its loop ends a request at a stop token, and preempts one of its own choice.
        state.status = RequestStatus.FINISHED
        if reason == "preempted":
            self._cache.free_blocks(state.request_id, no_cache=True)
        scheduler.finish_request(state.request_id)

    def usage(self) -> list[protocol.Usage]:
        """A sector is free if all its blocks are, and cached if the others are."""
        pool = self._cache.pool
        free, cached = pool.num_free_sectors, 0
        for allocator in self._allocators:
            size, trees = allocator.blocks_per_sector, pool._free_blocks[allocator.index].trees
            free += sum(len(blocks) == size for blocks in trees.values())
            cached += len({block // size for block in allocator.ledger.cached_blocks})
        in_use = {
            block // allocator.blocks_per_sector
            for allocator in self._allocators
            for table in allocator.block_table.values()
            for block in table
        }
        return [protocol.Usage(len(in_use), cached, free)]

    def write(
        self, layer: int, plane: int, slots: NDArray[np.int64], fingerprints: NDArray[np.uint64]
    ) -> None:
        self._fingerprints[layer, plane][slots] = fingerprints

    def read(self, layer: int, plane: int, slots: NDArray[np.int64]) -> NDArray[np.uint64]:
        return np.asarray(self._fingerprints[layer, plane][slots])

    def fork(self, request: str, child: str) -> bool:
        """As the end of `update_batch`, which itself forks a request only once."""
        parent, unique = self._states[request], f"{child}#{next(self._serial)}"
        copies: dict[str, Any] = {name: ([], []) for name in self._cache.cache_allocators}
        self._cache.pool.try_to_free_sectors()
        if not self._cache.prepare_fork_request(parent, [unique], copies):
            return False
        self._states[child] = self._scheduler.active_requests[unique] = parent.fork(unique)
        self._sampled[unique] = list(self._sampled[parent.request_id])
        self._cache.perform_cache_copy(copies)
        return True

    def reset(self) -> None:
        self._cache.reset()

    def close(self) -> None:
        """The cache holds nothing but Python objects and a CPU tensor."""
