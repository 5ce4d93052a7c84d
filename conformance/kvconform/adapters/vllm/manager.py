"""Drives `KVCacheManager` with the calls that vLLM's scheduler makes, on the suite's batches."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from vllm.v1.request import RequestStatus

from kvconform import protocol
from kvconform.adapters.vllm import release
from kvconform.adapters.vllm.driver import Driver


class ManagerDriver(Driver):
    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        self.manager = release.new_manager(
            self.cache_config, self.max_model_len, self.block, caching=self.caching
        )

    def admit(self, request: protocol.Request) -> protocol.Admission:
        self.requests[request.id] = self.translate(request)
        return protocol.Admission.QUEUED

    def append(self, sampled: Mapping[str, int]) -> None:
        for name, token in sampled.items():
            self.requests[name].append_output_token_ids(token)

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        self.manager.new_step_starts()
        granted = {}
        for name, count in wanted.items():
            request, blocks, hit = self.requests[name], None, 0
            if request.status == RequestStatus.WAITING:
                blocks, hit = release.look_up(self.manager, request)
            start = request.num_computed_tokens + hit
            span = range(start, min(start + count, request.num_tokens))
            if self.manager.allocate_slots(request, len(span), hit, blocks) is not None:
                request.status, request.num_computed_tokens = RequestStatus.RUNNING, span.stop
                release.add_in_flight(request, len(span))
                granted[name] = span
        return protocol.Reservation(granted, copies=self.copies(release.take_copies(self.manager)))

    def table(self, its_id: str, group: int) -> NDArray[np.int64]:
        return np.array(self.manager.get_block_ids(its_id)[group], np.int64)

    def computed(self, granted: Mapping[str, range]) -> None:
        for name, span in granted.items():
            release.add_in_flight(self.requests[name], -len(span))

    def update_weights(self, model: str, lora_id: int | None) -> bool:
        return bool(self.manager.reset_prefix_cache())

    def release(self, request: str, reason: protocol.Reason) -> None:
        self.manager.free(self.requests.pop(request))
