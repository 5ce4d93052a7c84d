"""`--impl=kvref`. With `--impl-option memory=listed` it lists its copies and needs no torch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kvref
from kvconform import __version__, protocol
from kvconform.protocol import Capability
from kvref.connector import KvCacheConnectorScheduler, RequestInfo, SchedulerOutput, Tables
from kvref.layers import Kind


def _owns_tensors(options: Mapping[str, str]) -> bool:
    if dict(options) not in ({}, {"memory": "tensors"}, {"memory": "listed"}):
        raise ValueError("kvref takes one option: memory=tensors (the default) or memory=listed")
    return options.get("memory") != "listed"


def _layer(layer: protocol.Layer) -> kvref.Layer:
    kind: Kind
    match layer.kind:
        case "full":
            kind = kvref.FullAttention()
        case "window":
            kind = kvref.SlidingWindow(layer.window, layer.sinks)
        case "recurrent":
            kind = kvref.Recurrent()
        case "compressed":
            kind = kvref.Compressed(layer.ratio)
    # Four float16 values make the eight bytes of a slot.
    return kvref.Layer(kind, head_dim=4, planes=layer.planes)


def _stats(stats: kvref.Stats) -> protocol.Stats:
    return protocol.Stats(**{name: getattr(stats, name) for name in vars(protocol.Stats())})


def _identity(
    scope: kvref.ReuseScope, media: Sequence[kvref.Media]
) -> tuple[protocol.Scope, list[protocol.Media]]:
    salt = None if scope.salt is None else str(scope.salt)
    items = [protocol.Media(item.start, item.stop, item.digest) for item in media]
    return protocol.Scope(scope.lora_id, salt), items


def _scope(scope: protocol.Scope) -> kvref.ReuseScope:
    return kvref.ReuseScope(scope.lora_id, scope.salt)


def _media(media: Sequence[protocol.Media]) -> list[kvref.Media]:
    return [kvref.Media(item.start, item.stop, item.digest) for item in media]


class Connector(KvCacheConnectorScheduler):
    def __init__(self, suite: protocol.Connector) -> None:
        self._suite = suite

    def get_num_new_matched_tokens(
        self, request: RequestInfo, num_computed_tokens: int
    ) -> tuple[int, bool]:
        identity = _identity(request.scope, request.media)
        told = protocol.Request(str(request.request_id), request.tokens, *identity)
        return self._suite.get_num_new_matched_tokens(told, num_computed_tokens)

    def update_state_after_alloc(self, request: RequestInfo, block_ids: Tables) -> None:
        self._suite.update_state_after_alloc(str(request.request_id), block_ids)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> None:
        self._suite.build_connector_meta(
            [
                protocol.TableUpdate(str(data.request_id), group, data.first_new_block[group], row)
                for data in scheduler_output.new_requests + scheduler_output.cached_requests
                for group, row in enumerate(data.new_block_ids)
            ]
        )

    def request_finished(self, request: RequestInfo, cache_block_ids: Tables) -> bool:
        return self._suite.request_finished(str(request.request_id), cache_block_ids)


class Manager:
    def __init__(self, setup: protocol.Setup) -> None:
        self._owns_tensors = _owns_tensors(setup.options)
        self._notices: list[kvref.Notice] = []
        layers = [_layer(layer) for layer in setup.layers]
        self.backend = kvref.KVCacheManager(
            setup.llm_args,
            layers,
            device=setup.device,
            tensors=self._owns_tensors,
            on_notice=self._notices.append,
            connector=Connector(setup.connector) if setup.connector else None,
        )
        if setup.connector:
            setup.connector.register_kv_caches(self.backend.groups[0].tokens_per_block)
        self._bits = [self._view(i) for i in range(len(layers))] if self._owns_tensors else []

    def layout(self) -> protocol.Layout:
        groups = self.backend.groups
        return protocol.Layout(
            groups[0].tokens_per_block,
            [protocol.Pool(group.pool.size, group.slots_per_page) for group in groups],
            [protocol.Group(group.layers, pool=group.index) for group in groups],
            protocol.Traits(reuses_generated=not self.backend.policy.min_snapshot, eviction="lru"),
        )

    def admit(self, request: protocol.Request) -> int | protocol.Admission:
        try:
            return self.backend.admit(
                request.id,
                request.tokens,
                scope=_scope(request.scope),
                media=_media(request.media),
                conversation=request.conversation,
                prefill_only=request.prefill_only,
            )
        except kvref.RequestTooLongError:
            return protocol.Admission.REFUSED

    def append(self, sampled: Mapping[str, int]) -> None:
        self.backend.append(sampled)

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        step = self.backend.reserve(wanted)
        copies = []
        for group, sources, targets in () if self._owns_tensors else step.copies:
            size = self.backend.groups[group].slots_per_page
            pairs = zip(sources.tolist(), targets.tolist(), strict=True)
            copies += [protocol.Copy(old * size, new * size, size, group) for old, new in pairs]
        notices = [protocol.Notice(*notice) for notice in self._notices]
        self._notices.clear()
        return protocol.Reservation(step.granted, copies=copies, notices=notices)

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        return self.backend.slots(request, group, start, stop)

    def computed(self, granted: Mapping[str, range]) -> None:
        self.backend.computed(kvref.Step(granted))

    def release(self, request: str, reason: protocol.Reason) -> None:
        self.backend.release(request)

    def usage(self) -> list[protocol.Usage]:
        return [protocol.Usage(*usage) for usage in self.backend.usage()]

    def close(self) -> None:
        """The manager holds nothing but memory."""

    def probe(
        self, scope: protocol.Scope, tokens: list[int], media: Sequence[protocol.Media]
    ) -> int:
        if media:
            return self.backend.probe_reuse(_scope(scope), tokens, _media(media))
        return self.backend.probe_prefix_match_length(tokens, scope.lora_id, scope.salt)

    def revert(self, granted: Mapping[str, range]) -> None:
        self.backend.revert(kvref.Step(granted))

    def close_conversation(self, conversation: str) -> None:
        self.backend.close_conversation(conversation)

    def take_stats(self) -> protocol.Stats:
        return _stats(self.backend.take_stats())

    def request_stats(self, request: str) -> protocol.Stats:
        return _stats(self.backend.request_stats(request))

    def take_events(self) -> list[protocol.Stored | protocol.Removed]:
        return [
            protocol.Removed(event.group, event.block_hashes)
            if isinstance(event, kvref.Removed)
            else protocol.Stored(
                event.group,
                event.parent_hash,
                event.block_hashes,
                event.tokens,
                *_identity(event.scope, event.media),
                event.has_page,
            )
            for event in self.backend.take_events()
        ]

    def write(
        self, layer: int, plane: int, slots: NDArray[np.int64], values: NDArray[np.uint64]
    ) -> None:
        bits = self._bits[layer]
        pages, offsets = np.divmod(slots, bits.shape[2])
        words = values.view(np.int64)
        bits[pages, plane, offsets] = (
            words if isinstance(bits, np.ndarray) else bits.new_tensor(words)
        )

    def read(self, layer: int, plane: int, slots: NDArray[np.int64]) -> NDArray[np.uint64]:
        bits = self._bits[layer]
        pages, offsets = np.divmod(slots, bits.shape[2])
        words = bits[pages, plane, offsets]
        return np.asarray(words if isinstance(words, np.ndarray) else words.cpu()).view(np.uint64)

    def _view(self, layer: int) -> Any:
        """The layer's tensor as one 64-bit word per slot. On the CPU, NumPy indexes it faster."""
        import torch

        bits = self.backend.storage.kv(layer).view(torch.int64)[..., 0, 0]
        return bits if bits.is_cuda else bits.numpy()


class Implementation:
    def declare(self, options: Mapping[str, str]) -> protocol.Declaration:
        lacking = set() if _owns_tensors(options) else {Capability.TENSORS}
        return protocol.Declaration("kvref", __version__, set(Capability) - lacking)

    def create(self, setup: protocol.Setup) -> Manager:
        return Manager(setup)


kvconform_implementation = Implementation()
