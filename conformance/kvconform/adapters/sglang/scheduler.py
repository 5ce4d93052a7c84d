"""Drives SGLang's scheduler, without overlap. It picks its own batches, and retracts requests."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sglang.srt.managers.io_struct import AbortReq

from kvconform import protocol
from kvconform.adapters import name_of
from kvconform.adapters.sglang import release, states
from kvconform.adapters.sglang.build import publish_server_args
from kvconform.adapters.sglang.driver import Driver
from kvconform.adapters.sglang.engine import Engine
from kvconform.adapters.sglang.requests import translate

_TOKENS_AHEAD = 2
"""How many more tokens each request may generate. The adapter is not told how long a reply will be,
so the limit moves with each step, and SGLang never sees a request as about to end."""


class SchedulerDriver(Driver):
    def __init__(self, setup: protocol.Setup, core: str) -> None:
        super().__init__(setup, core)
        self._lacking_tokens: set[Any] = set()
        """The requests whose last token is still the placeholder."""
        self.engine = Engine(self.cache, lambda request: request not in self._lacking_tokens)
        self._admitted: dict[str, protocol.Request] = {}
        self._batch: Any = None
        self._written: dict[str, tuple[range, Any]] = {}
        """By request, the positions of the pending step, and their part of `out_cache_loc`."""

    def layout(self) -> protocol.Layout:
        layout = super().layout()
        # `PrefillAdder` admits a prompt only if more than a page and its reply would fit besides.
        spare_pages = 1 + -(-(_TOKENS_AHEAD + 2) // self.page)
        traits = replace(
            layout.traits, publishes="next_step", spare_pages=spare_pages, makes_room=True
        )
        return replace(layout, traits=traits)

    def admit(self, request: protocol.Request) -> protocol.Admission:
        publish_server_args(self.setup)
        self._admitted[request.id] = request
        self.requests[request.id] = translate(request)
        self.engine._add_request_to_queue(self.requests[request.id])
        return protocol.Admission.QUEUED

    def append(self, sampled: Mapping[str, int]) -> None:
        for name, token in sampled.items():
            self.requests[name].output_ids[-1] = token
            self._lacking_tokens.remove(self.requests[name])

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        publish_server_args(self.setup)
        self.engine.chunked_prefill_size = self._budget(sum(wanted.values()))
        for request in self.requests.values():
            request.sampling_params.max_new_tokens = len(request.output_ids) + _TOKENS_AHEAD
        running = [name for name, request in self.requests.items() if request.kv.holds_kv]
        if not wanted:
            self.engine.poll()
        with states.WithoutPinning():
            self._batch = batch = self.engine.plan() if wanted else None
        preempted = [name for name in running if not self.requests[name].kv.holds_kv]
        for name in [name for name, request in self.requests.items() if request.finished()]:
            self._submit_again(name)

        self._written = _written_by(batch) if batch else {}
        if batch and batch.forward_mode.is_extend():
            for pool in self.state_pools:
                self.copies += states.restored(batch, pool)
        copies, self.copies = self.copies, []
        granted = {name: span for name, (span, _) in self._written.items()}
        return protocol.Reservation(granted, preempted, copies)

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        """As in SGLang's kernels, a step writes by `out_cache_loc` and reads by the table."""
        slots = super().slots(request, group, start, stop)
        span, locations = self._written.get(request, (range(0), None))
        first, end = max(start, span.start), min(stop, span.stop)
        if first < end and group not in self.state_pools:
            written = locations[first - span.start : end - span.start]
            slots = slots.copy()
            slots[first - start : end - start] = self.pools[group].own_slots(written)
        return slots

    def computed(self, granted: Mapping[str, range]) -> None:
        publish_server_args(self.setup)
        batch, self._batch, self._written = self._batch, None, {}
        if not batch:
            return
        for pool in self.state_pools:
            self.copies += states.saved(batch, pool)
        sampling = [request for request in batch.reqs if request is not self.engine.chunked_req]
        with states.WithoutPinning():
            self.engine.process_batch_result(batch, self.engine.run_batch(batch))
        self._lacking_tokens.update(sampling)

    def release(self, request: str, reason: protocol.Reason) -> None:
        """SGLang ends a running request with the result of a step, and the suite does so later."""
        publish_server_args(self.setup)
        ending, engine = self.requests.pop(request), self.engine
        del self._admitted[request]
        self._lacking_tokens.discard(ending)
        if ending is engine.chunked_req or not ending.kv.holds_kv:
            engine.abort_request(AbortReq(rid=ending.rid))
            engine.process_pending_chunked_abort()
        elif reason == "finished":
            ending.finish_outside_step(release.request_types.FINISH_LENGTH(len(ending.output_ids)))
            engine.request_retirer.release(ending, checkpoint=True)
        else:
            engine.request_retirer.abort(ending, checkpoint=reason == "aborted")
        self.cache.flush_pending_backups()

    def reset(self) -> None:
        self._flush()

    def update_weights(self, model: str, lora_id: int | None) -> bool:
        return self._flush()

    def _flush(self) -> bool:
        publish_server_args(self.setup)
        if not self.requests:
            self.engine.plan()  # Ended requests leave their batches only in an idle round.
        return bool(self.engine.flush_cache(empty_cache=False))

    def _budget(self, wanted: int) -> int:
        """Round a step's budget of tokens up to whole pages.

        With snapshots it is one page: SGLang wants a state after each page, and the suite computes
        only the state at a step's end.
        """
        return self.page if self.takes_snapshots else max(1, -(-wanted // self.page)) * self.page

    def _submit_again(self, name: str) -> None:
        """Resubmit a request that SGLang has aborted for lack of memory, with all its tokens."""
        admitted, aborted = self._admitted[name], self.requests[name]
        self.admit(replace(admitted, tokens=[*admitted.tokens, *aborted.output_ids]))


def _written_by(batch: Any) -> dict[str, tuple[range, Any]]:
    counts = batch.extend_lens if batch.forward_mode.is_extend() else [1] * batch.batch_size()
    rows = zip(batch.reqs, batch.seq_lens.tolist(), batch.out_cache_loc.split(counts), strict=True)
    return {
        name_of(request.rid): (range(stop - len(locations), stop), locations)
        for request, stop, locations in rows
    }
