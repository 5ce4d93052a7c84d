"""Drives transformers' scheduler and `update_batch`, on the suite's batches."""

import itertools
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers.generation.continuous_batching.requests import (
    TMP_TOKEN_ID,
    RequestState,
    RequestStatus,
)

from kvconform import protocol
from kvconform.adapters.transformers import release
from kvconform.adapters.transformers.processor import Processor


class _Step(NamedTuple):
    future: Any
    span: range


class CacheDriver:
    def __init__(self, setup: protocol.Setup) -> None:
        self._cache = release.Cache(setup)
        self._scheduler = release.new_scheduler(self._cache.cache)
        self._processor = Processor(self._scheduler)
        self._states: dict[str, Any] = {}
        self._sampled: dict[str, list[int]] = {}
        """The tokens that `append` has brought, by transformers' request id. transformers wants a
        token with the step that samples it, and the suite may tell it only later."""
        self._serial = itertools.count()
        self._batches: deque[dict[str, _Step]] = deque()
        """The batches that are reserved and have not run: two under asynchronous batching."""
        self._fingerprints = {
            (layer, plane): rows.numpy().view(np.uint64)[:, 0, 0]
            for layer in range(len(setup.layers))
            for plane, rows in enumerate(self._cache.planes(layer))
        }

    def layout(self) -> protocol.Layout:
        return self._cache.layout()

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
        failed = self._drop_failed()
        wanted = {name: count for name, count in wanted.items() if name in self._states}
        batch = self._schedule(wanted)
        if wanted and not batch and self._cache.evict():
            batch = self._schedule(wanted)
        left_out = [self._states[name] for name in wanted if name not in batch]
        if any(state.status != RequestStatus.PENDING for state in left_out):
            self._cache.evict()
        self._batches.append(batch)
        return protocol.Reservation({name: step.span for name, step in batch.items()}, failed)

    def _drop_failed(self) -> list[str]:
        """Forget the requests that `update_batch` has failed for filling the whole cache.

        They are not submitted again, as they would fail again.
        """
        failed = [name for name, s in self._states.items() if s.status == RequestStatus.FAILED]
        for name in failed:
            del self._states[name]
        return failed

    def _schedule(self, wanted: Mapping[str, int]) -> dict[str, _Step]:
        """Schedule one request at a time, so that each has its own token budget."""
        batch, started = {}, set[str]()
        for name, count in wanted.items():
            state = self._states[name]
            futures, *_ = self._scheduler._process_candidates([state], count, sys.maxsize, started)
            for future in futures:
                # transformers advances a request like this while it builds the batch's inputs.
                start = state.position_offset
                state.position_offset += future.query_length
                if future.has_new_token:
                    state.tokens_to_process = [TMP_TOKEN_ID]
                batch[name] = _Step(future, range(start, state.position_offset))
        self._scheduler._cleanup_waiting_queue(started)
        return batch

    def slots(self, request: str, group: int, start: int, stop: int) -> list[int]:
        """A step's own positions come from its write indices, and earlier ones from its reads."""
        allocator, state = self._cache.allocators[group], self._states[request]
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
        self._processor.update(futures, tokens)

    def _next_token(self, state: Any) -> int:
        """Return the request's next sampled token, or 0 if `append` has yet to bring it."""
        pending = self._sampled[state.request_id][len(state.generated_tokens) :]
        return pending[0] if pending else 0

    def release(self, request: str, reason: protocol.Reason) -> None:
        if (state := self._states.pop(request, None)) is None:
            return
        if reason == "aborted" or state.status == RequestStatus.PENDING:
            self._cancel(state.request_id)
            return
        # transformers' loop does this at a stop token, or to a request that it chooses to preempt.
        state.status = RequestStatus.FINISHED
        if reason == "preempted":
            self._cache.free_preempted(state.request_id)
        self._scheduler.finish_request(state.request_id)

    def _cancel(self, request_id: str) -> None:
        self._scheduler.set_request_cancellation(request_id)
        self._scheduler.clear_cancelled_requests()

    def usage(self) -> list[protocol.Usage]:
        return [self._cache.usage()]

    def cached_pages(self) -> list[protocol.CachedPage]:
        return self._cache.cached_pages()

    def write(
        self, layer: int, plane: int, slots: NDArray[np.int64], fingerprints: NDArray[np.uint64]
    ) -> None:
        self._fingerprints[layer, plane][slots] = fingerprints

    def read(self, layer: int, plane: int, slots: NDArray[np.int64]) -> NDArray[np.uint64]:
        return np.asarray(self._fingerprints[layer, plane][slots])

    def fork(self, request: str, child: str) -> bool:
        parent, scheduler = self._states[request], self._scheduler
        parent.num_children = 1
        scheduler._requests_to_fork.append(parent)
        self._processor.update([], [])
        born = f"{parent.request_id}__child#0"
        if born in scheduler.waiting_requests:
            self._cancel(born)
            return False
        # transformers forks a request only once, so its next child would have the same id.
        state = self._states[child] = scheduler.active_requests[born]
        state.request_id = f"{child}#{next(self._serial)}"
        for by_id in scheduler.active_requests, *(a.block_table for a in self._cache.allocators):
            by_id[state.request_id] = by_id.pop(born)
        self._sampled[state.request_id] = list(self._sampled[parent.request_id])
        return True

    def reset(self) -> None:
        self._cache.cache.reset()

    def close(self) -> None:
        """The cache holds nothing but Python objects and a CPU tensor."""
