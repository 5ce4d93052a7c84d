"""One `kvref.KVCacheManager`, behind the protocol."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

import kvref
from kvconform import protocol
from kvconform.adapters.kvref import connector, values
from kvconform.adapters.kvref.batching import read_fingerprints
from kvconform.adapters.kvref.ranks import RankSetup
from kvref.connectors.files import DIGEST_BYTES
from kvref.connectors.folder import folder_config
from kvref.connectors.link import Ends, Halves
from kvref.sizing import lower_tiers

if TYPE_CHECKING:
    import torch


def owns_tensors(options: Mapping[str, str]) -> bool:
    if dict(options) not in ({}, {"memory": "tensors"}, {"memory": "listed"}):
        raise ValueError("kvref takes memory=tensors (the default), memory=listed or a connector=")
    return options.get("memory") != "listed"


def _store(folder: Path, setup: protocol.Setup) -> dict[str, str]:
    entries = setup.ranks * (setup.block_bytes + DIGEST_BYTES * len(set(setup.layers)))
    return folder_config(folder, setup.store_blocks and setup.store_blocks * entries)


class Manager:
    backend_class: ClassVar[type[kvref.PlainManager]] = kvref.KVCacheManager

    def __init__(self, setup: protocol.Setup) -> None:
        self._owns_tensors = owns_tensors(setup.options) and not setup.books_only
        self._notices: list[kvref.Notice] = []
        self._scopes: dict[str, dict[protocol.Scope, None]] = defaultdict(dict)
        """The scopes in which each conversation id has been used. The protocol closes an id in all
        scopes at once, and kvref in one at a time."""
        layers = [values.to_layer(layer, setup) for layer in setup.layers]
        store = {"kv_connector_config": _store(setup.store, setup)} if setup.store else {}
        self.worker = None
        if suite := setup.connector:
            self.worker = connector.Worker(suite, setup.replicas)
            halves: Halves | None = connector.Scheduler(suite), self.worker
        else:
            halves = self.own_connector(setup) if setup.store else None
        self.setup = setup
        rank, allgather = (
            (setup.rank, setup.allgather) if isinstance(setup, RankSetup) else (0, None)
        )
        settings = dict(setup.llm_args["kv_cache_config"])
        if setup.rank_bytes:
            settings["max_gpu_total_bytes"] = setup.rank_bytes[rank]
        self.backend = self.backend_class(
            {**setup.llm_args, **store, "kv_cache_config": settings},
            layers,
            device=setup.device or "cpu",
            tensors=self._owns_tensors,
            kv_layout="HND" if setup.other_layout else "NHD",
            model=setup.model,
            lora_name=self.lora_name,
            rank=(rank, setup.ranks if allgather else setup.replicas),
            connector=halves,
            allgather=allgather or self._gather_from_replicas,
            transfer_timeout=setup.transfer_timeout,
            on_notice=self._notices.append,
        )
        self._tiers: list[Any] = ["device", *lower_tiers(self.backend.llm_args.kv_cache_config)]
        self._heads = values.heads_in_a_slot(setup)
        self._cached_page = cache(self._describe_page)
        """`_describe_page`, memoised. The suite lists the cached pages after every call."""

    def own_connector(self, setup: protocol.Setup) -> Halves | None:
        """A subclass may return a connector to use in place of kvref's folder connector."""
        return None

    def lora_name(self, lora_id: int) -> int | str:
        return self.setup.lora_name(lora_id)

    def gather_ends(self, own: Ends) -> list[Ends]:
        return self.worker.allgather(own) if self.worker else [own]

    def layout(self) -> protocol.Layout:
        """The pools are listed tier by tier, so a group's device pool has the group's index."""
        groups = self.backend.groups
        pools = [
            protocol.Pool(
                len(group.pool.tiers[level].physical) * group.kernel_blocks,
                group.slots_per_page // group.kernel_blocks,
                tier=name,
                page_bytes=group.page_bytes // group.kernel_blocks,
            )
            for level, name in enumerate(self._tiers)
            for group in groups
        ]
        traits = protocol.Traits(
            reuses_generated=not self.backend.policy.min_snapshot,
            eviction="lru",
            recovers_async_loads=True,
            recovers_sync_loads=True,
            updates_under_transfers=True,
        )
        block = groups[0].tokens_per_block
        members = [
            protocol.Group(group.layers, group.index, tokens_per_block=block // group.kernel_blocks)
            for group in groups
        ]
        return protocol.Layout(block, pools, members, traits)

    def admit(self, request: protocol.Request) -> int | protocol.Admission:
        if request.conversation:
            self._scopes[request.conversation][request.scope] = None
        try:
            return self.backend.admit(
                request.id,
                request.tokens,
                scope=values.to_scope(request.scope),
                media=values.to_media(request.media),
                conversation=request.conversation,
                prefill_only=request.prefill_only,
                priority=request.priority,
                retention=[kvref.RetentionRange(**vars(item)) for item in request.retention],
            )
        except kvref.RequestTooLongError:
            return protocol.Admission.REFUSED

    def append(self, sampled: Mapping[str, int]) -> None:
        self.backend.append(sampled)

    def reserve(self, wanted: Mapping[str, int]) -> protocol.Reservation:
        step = self.backend.reserve(wanted)
        left_to_the_suite = () if self._owns_tensors else step.copies
        copies = [
            self._listed(group, *physical)
            for group, sources, targets in left_to_the_suite
            for physical in zip(sources.tolist(), targets.tolist(), strict=True)
        ]
        notices = [
            protocol.Notice(topic, message) for topic, message in self._notices if topic != "config"
        ]
        self._notices.clear()
        return protocol.Reservation(step.granted, copies=copies, notices=notices)

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        return self.backend.slots(request, group, start, stop)

    def computed(self, granted: Mapping[str, range]) -> None:
        self.backend.computed(kvref.Step(granted))

    def release(self, request: str, reason: protocol.Reason) -> None:
        self.backend.release(request)

    def usage(self) -> list[protocol.Usage]:
        return [
            protocol.Usage(*(pages * group.kernel_blocks for pages in usage))
            for level in range(len(self._tiers))
            for group, usage in zip(self.backend.groups, self.backend.usage(level), strict=True)
        ]

    def close(self) -> None:
        """The manager holds nothing but memory."""

    def probe(
        self, scope: protocol.Scope, tokens: list[int], media: Sequence[protocol.Media]
    ) -> int:
        if media:
            return self.backend.probe_reuse(values.to_scope(scope), tokens, values.to_media(media))
        return self.backend.probe_prefix_match_length(tokens, scope.lora_id, scope.salt)

    def cached_pages(self) -> list[protocol.CachedPage]:
        return [
            self._cached_page(group, *page)
            for group in range(len(self.backend.groups))
            for page in self.backend.cached_pages(group)
        ]

    def revert(self, granted: Mapping[str, range]) -> None:
        self.backend.revert(kvref.Step(granted))

    def suspend(self, request: str) -> None:
        self.backend.suspend(request)

    def reset(self) -> None:
        self.backend.reset()

    def propose(self, request: str, drafts: list[int]) -> None:
        self.backend.propose(request, drafts)

    def accept(self, request: str, count: int) -> None:
        self.backend.accept(request, count)

    def accept_path(self, request: str, path: list[int]) -> list[protocol.Copy]:
        moves = self.backend.accept_path(request, path)
        listed = () if self._owns_tensors else moves
        return [protocol.Copy(source, target, 1, group) for group, source, target in listed]

    def fork(self, request: str, child: str) -> bool:
        self.backend.fork(request, child)
        return True

    def update_weights(self, model: str, lora_id: int | None) -> bool:
        self.backend.update_weights(model)
        return True

    def set_time(self, seconds: int) -> None:
        self.backend.set_time(seconds)

    def close_conversation(self, conversation: str) -> None:
        for scope in self._scopes.pop(conversation, ()):
            self.backend.close_conversation(conversation, values.to_scope(scope))

    def take_stats(self) -> protocol.Stats:
        return values.from_stats(self.backend.take_stats())

    def request_stats(self, request: str) -> protocol.Stats:
        return values.from_stats(self.backend.request_stats(request))

    def take_events(self) -> list[protocol.Stored | protocol.Removed]:
        return [
            protocol.Removed(event.group, event.block_hashes)
            if isinstance(event, kvref.Removed)
            else protocol.Stored(
                event.group,
                event.parent_hash,
                event.block_hashes,
                event.tokens,
                *values.from_identity(event.scope, event.media),
                event.has_page,
            )
            for event in self.backend.take_events()
        ]

    def write(
        self, layer: int, plane: int, slots: NDArray[np.int64], fingerprints: NDArray[np.uint64]
    ) -> None:
        bits = self._bits[layer]
        pages, offsets = np.divmod(slots, bits.shape[2])
        bits[pages, plane, offsets] = fingerprints.view(bits.dtype).reshape(-1, self._heads)

    def read(self, layer: int, plane: int, slots: NDArray[np.int64]) -> NDArray[np.uint64]:
        return read_fingerprints(self._bits[layer], plane, slots)

    def read_tier(self, pool: int, layer: int, slots: NDArray[np.int64]) -> NDArray[np.uint64]:
        self.backend.storage.streams.host_waits_for_copies()
        tier = pool // len(self.backend.groups)
        return read_fingerprints(self.words(layer, tier).numpy(), 0, slots)

    def words(self, layer: int, tier: int = 0) -> "torch.Tensor":
        """The layer's tensor by page, plane and slot, with one integer for each head."""
        import torch

        word = torch.int64 if self._heads == 1 else torch.int32
        return self.backend.storage.kv(layer, tier).view(word)[..., : self._heads, 0]

    @cached_property
    def _bits(self) -> list[NDArray[Any]]:
        """Each layer's `words` as a NumPy view. With a `--device`, `Batching` is used instead."""
        return [self.words(layer).numpy() for layer in range(len(self.setup.layers))]

    def _gather_from_replicas(self, own: object) -> Sequence[object]:
        """The replicas that the suite plays differ from this one only in when transfers end."""
        return self.gather_ends(own) if isinstance(own, Ends) else [own] * self.setup.replicas

    def _describe_page(self, index: int, physical: int, tokens: int) -> protocol.CachedPage:
        group = self.backend.groups[index]
        pool, slot = self._place(index, physical)
        # A state has one slot, and a compressed layer one for each whole run of tokens.
        count = tokens * group.slots_per_page // group.tokens_per_block
        return protocol.CachedPage(index, slot, 1 if group.kind.is_recurrent else count, pool)

    def _listed(self, group: int, source_block: int, target_block: int) -> protocol.Copy:
        pool, source = self._place(group, source_block)
        target_pool, target = self._place(group, target_block)
        width = self.backend.groups[group].slots_per_page
        return protocol.Copy(source, target, width, pool, target_pool)

    def _place(self, group: int, physical: int) -> tuple[int, int]:
        """The pool in which a physical block lies, and its first slot there."""
        groups = self.backend.groups
        tiers = groups[group].pool.tiers
        level = next(level for level, tier in enumerate(tiers) if physical in tier.physical)
        page = physical - tiers[level].physical.start
        return level * len(groups) + group, page * groups[group].slots_per_page
