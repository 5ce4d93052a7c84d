"""Makes the calls of SGLang's scheduler, without overlap, with a batch for each request."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from kvconform import protocol
from kvconform.adapters.sglang import release, states
from kvconform.adapters.sglang.build import publish_server_args
from kvconform.adapters.sglang.driver import Driver
from kvconform.adapters.sglang.pools import StatePool
from kvconform.adapters.sglang.requests import translate


class BatchDriver(Driver):
    def __init__(self, setup: protocol.Setup, core: str) -> None:
        super().__init__(setup, core)
        self._rows = self.cache.req_to_token_pool
        self._allocator = self.cache.token_to_kv_pool_allocator
        self._on_pages = setup.options.get("chunks") != "any"
        self._model = SimpleNamespace(
            vocab_size=2**31,
            token_id_vocab_size=2**31,
            is_encoder_decoder=False,
            hf_text_config=SimpleNamespace(mamba_chunk_size=self.page),
        )
        self._batches: dict[str, Any] = {}
        """The latest batch of each request that has begun to run."""

    def layout(self) -> protocol.Layout:
        layout = super().layout()
        if self._on_pages or not self.state_pools:
            return layout
        # A chunk that begins inside a page has no snapshot on a boundary.
        return replace(layout, traits=replace(layout.traits, retention="unspecified"))

    def admit(self, request: protocol.Request) -> protocol.Admission:
        self.requests[request.id] = translate(request)
        return protocol.Admission.QUEUED

    def append(self, sampled: Mapping[str, int]) -> None:
        for name, token in sampled.items():
            self.requests[name].output_ids.append(token)

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        publish_server_args(self.setup)
        granted = {}
        for name, count in wanted.items():
            request = self.requests[name]
            span = self._decode(name) if request.output_ids else self._extend(name, count)
            if span:
                granted[name] = span
        copies, self.copies = self.copies, []
        return protocol.Reservation(granted, copies=copies)

    def computed(self, granted: Mapping[str, range]) -> None:
        publish_server_args(self.setup)
        for name in granted:
            batch = self._batches[name]
            for pool in self.state_pools:
                self.copies += states.saved(batch, pool)
            if batch.forward_mode.is_extend():
                release.checkpoint(self.requests[name], self.cache)
            elif self.takes_snapshots:
                states.record_decode_snapshot(batch)

    def release(self, request: str, reason: protocol.Reason) -> None:
        publish_server_args(self.setup)
        ended = self.requests.pop(request)
        if self._batches.pop(request, None) is None:
            return
        if reason == "finished":
            ended.finished_reason = release.request_types.FINISH_LENGTH(len(ended.output_ids))
        elif reason == "aborted":
            ended.finished_reason = release.request_types.FINISH_ABORT()
        # The scheduler publishes nothing more of a request that it retracts or aborts in prefill.
        is_prefilled = release.held(ended).kv_committed_len >= len(ended.origin_input_ids)
        release.free(ended, self.cache, keep=ended.finished() and is_prefilled)

    def reset(self) -> None:
        self.cache.reset()
        self._rows.clear()
        self._allocator.clear()

    def update_weights(self, model: str, lora_id: int | None) -> bool:
        """Imitate `flush_cache`, which an update calls. It refuses while any request is live."""
        if not self.requests:
            self.reset()
        return not self.requests

    def _decode(self, name: str) -> range | None:
        batch, position = self._batches[name], release.held(self.requests[name]).kv_committed_len
        if not batch.check_decode_mem():
            return None
        with states.WithoutPinning() if self.takes_snapshots else nullcontext():
            batch.prepare_for_decode()
        return range(position, position + 1)

    def _extend(self, name: str, count: int) -> range | None:
        request, is_new = self.requests[name], name not in self._batches
        if not is_new:
            request.init_next_round_input()
        elif not (self._rows.available_size() and self._look_up(request)):
            return None
        start = release.prefix_len(request)
        span = range(start, min(start + count, request.seqlen))
        if self.takes_snapshots:
            end = states.chunk_end(request, span.stop, self.page, on_pages=self._on_pages)
            span = range(span.start, end)
        if not self._has_room_for(span):
            if is_new:
                self._undo_lookup(request)
            return None
        release.set_chunk(request, span)
        batch = self._batches[name] = ScheduleBatch.init_new(
            [request],
            self._rows,
            self._allocator,
            self.cache,
            self._model,
            spec_algorithm=SpeculativeAlgorithm.NONE,
            **release.BATCH_OPTIONS,
        )
        batch.prepare_for_extend()
        for pool in self.state_pools:
            self.copies += states.restored(batch, pool)
        return span

    def _look_up(self, request: Any) -> bool:
        """Find and lock the request's hit. Return False if the request has to wait."""
        request.init_next_round_input(self.cache)
        release.lock(request, self.cache)
        return True

    def _has_room_for(self, span: range) -> bool:
        """SGLang raises if an allocation fails, and leaves it to the scheduler to ask first."""
        pages = (span.stop - 1) // self.page - (span.start - 1) // self.page
        usages = (pool.usage() for pool in self.pools if not isinstance(pool, StatePool))
        return all(pages <= usage.free + usage.cached for usage in usages)

    def _undo_lookup(self, request: Any) -> None:
        release.unlock(request, self.cache)
        held = release.held(request)
        held.mamba_cow_src_index = None
        if held.mamba_pool_idx is not None:
            release.free(request, self.cache, keep=False)
