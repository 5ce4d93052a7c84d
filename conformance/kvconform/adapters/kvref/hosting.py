"""kvref as the engine in which a connector for TensorRT-LLM is tested."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvconform import protocol
from kvconform.adapters.connectors import ConnectorOptions
from kvconform.adapters.kvref import trtllm
from kvconform.adapters.kvref.manager import Manager
from kvconform.protocol import Capability
from kvref.config import parse
from kvref.connectors.link import Halves

CAPABILITIES = {
    *(Capability.REUSE, Capability.PARTIAL_REUSE, Capability.ENABLE_PARTIAL_REUSE),
    *(Capability.LORA, Capability.SALT, Capability.MEDIA, Capability.DTYPE),
    *(Capability.TENSORS, Capability.STORE, Capability.CONNECTOR),
}
"""What TensorRT-LLM allows beside a connector that takes the cache as one tensor."""
IMITATION_WARNING = (
    "kvref imitates TensorRT-LLM's calls, from its docs and source. It has one layer group, and "
    "asks through `get_num_new_matched_tokens`, never `reserve_prefix`."
)


class Host(Manager):
    """A manager that calls the connector under test.

    TensorRT-LLM asks its connector for a hit in the step that schedules a request. So `admit` only
    queues the request, and `reserve` looks it up.
    """

    def __init__(self, setup: protocol.Setup, options: ConnectorOptions) -> None:
        self._options = options
        super().__init__(setup)
        self._queued: dict[str, protocol.Request] = {}
        self._tokens: dict[str, list[int]] = {}
        self._ids: dict[str, str] = {}
        """kvref's id for each of the suite's names. The suite may use a name again while a save
        still holds the earlier request."""
        self._serial = count()
        self._layers: list[Any] = []

    def own_connector(self, setup: protocol.Setup) -> Halves:
        """Create both halves of the connector under test.

        `extra` becomes environment variables, as TensorRT-LLM gives a connector no other settings.
        """
        os.environ.update({k: str(v) for k, v in self._options.settings(setup.store).items()})
        own = {
            # The folder's name keeps cases apart in a server that outlives them.
            "model": f"{Path(setup.store or '').name}-{setup.model}",
            "tensor_parallel_size": 1,
            "pipeline_parallel_size": 1,
        }
        llm_args = SimpleNamespace(**dict(parse(dict(setup.llm_args))[0]) | own)
        scheduler_class, worker_class = trtllm.load_classes(
            self._options.module, self._options.connector
        )
        scheduler = trtllm.Scheduler(scheduler_class(llm_args), lambda name: self._tokens[name])
        return scheduler, trtllm.Worker(worker_class(llm_args), scheduler.numbers)

    def layout(self) -> protocol.Layout:
        return self._options.describe(super().layout())

    def admit(self, request: protocol.Request) -> protocol.Admission:
        self._queued[request.id] = request
        return protocol.Admission.QUEUED

    def append(self, sampled: Mapping[str, int]) -> None:
        super().append({self._ids[name]: token for name, token in sampled.items()})
        for name, token in sampled.items():
            self._tokens[self._ids[name]].append(token)

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        arriving = [name for name in wanted if name in self._queued and self._look_up(name)]
        known = {self._ids[name]: n for name, n in wanted.items() if name in self._ids}
        by_id = super().reserve(known).granted
        granted = {name: by_id[its_id] for name, its_id in self._ids.items() if its_id in by_id}
        for name in arriving:
            if name in granted or self._ids[name] in self.backend.transferring:
                del self._queued[name]
            else:
                super().release(self._ids.pop(name), "preempted")
        return protocol.Reservation(granted)

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        return super().slots(self._ids[request], group, start, stop)

    def start_step(self) -> Collection[int]:
        self._layers = [self.backend.layer(index) for index in range(len(self.setup.layers))]
        for layer in self._layers:
            layer.__enter__()
        return ()

    def computed(self, granted: Mapping[str, range]) -> None:
        for layer in self._layers:
            layer.__exit__(None, None, None)
        super().computed({self._ids[name]: span for name, span in granted.items()})

    def release(self, request: str, reason: protocol.Reason) -> None:
        if not self._queued.pop(request, None):
            super().release(self._ids.pop(request), reason)

    def is_transferring(self) -> bool:
        return bool(self.setup.store and self.backend.transferring)

    def store_entries(self) -> Path | protocol.Entries:
        return self._options.place_of_entries(self.setup)

    def _look_up(self, name: str) -> bool:
        its_id = f"{name}#{next(self._serial)}" if self.setup.store else name
        request = replace(self._queued[name], id=its_id)
        self._tokens[request.id] = list(request.tokens)
        if super().admit(request) is protocol.Admission.REFUSED:
            return False
        self._ids[name] = request.id
        return True
