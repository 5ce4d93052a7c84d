"""Events that are missing, or that describe another cache than the one there is."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from kvconform import protocol
from kvconform.faults.hooks import Hooked, divert
from kvconform.faults.part_hooks import Announcing
from kvconform.faults.registry import fault
from kvconform.protocol import Reason, Setup
from kvref.group import Group
from kvref.pages import NO_PAGE, PagePool, Pages
from kvref.request import Request

Events = list[protocol.Stored | protocol.Removed]


@fault(
    "removals-are-silent",
    "EVENT-1",
    "mirror_follows_stores_and_evictions[block=4,policy=per_request]",
)
class RemovalsAreSilent(Hooked):
    """No removal is announced."""

    def take_events(self) -> Events:
        return [event for event in super().take_events() if isinstance(event, protocol.Stored)]


@fault("duplicate-announces-a-removal", "EVENT-1", "mirror_follows_duplicates[block=1]")
class DuplicateAnnouncesARemoval(Hooked):
    """Freeing a duplicate announces the removal of its block, which is still cached."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._removals: Events = []

    def release(self, request: str, reason: Reason) -> None:
        live, pool = self.live[request], self.groups[0].pool
        hashes = live.block_hashes(live.committed // self.block * self.block, self.block)
        for page, digest in zip(live.table.pages[0], hashes, strict=False):
            if page != NO_PAGE and not pool.cached[page]:
                self._removals.append(protocol.Removed(0, [digest % 2**64]))
        super().release(request, reason)

    def take_events(self) -> Events:
        removals, self._removals = self._removals, []
        return super().take_events() + removals


@fault(
    "T4",
    "EVENT-2",
    "mirror_follows_stores_and_evictions[shape=gemma,policy=per_request]",
    "vllm#44451",
)
class EventSkipsBlocks(Hooked):
    """A stored event leaves out the ids of the blocks without a page, and keeps their tokens."""

    def take_events(self) -> Events:
        return [
            replace(event, blocks=list(compress(event.blocks, event.has_page)), has_page=None)
            if isinstance(event, protocol.Stored) and event.has_page
            else event
            for event in super().take_events()
        ]


@fault("T5", "EVENT-2", "events_keep_scopes_and_media_apart[block=4]", "sglang#24568, sglang#30827")
class EventIdsOmitTheSalt(Hooked):
    """The ids in events ignore the salt, which the index honours."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._ids: dict[Hashable, Hashable] = {None: None}

    def take_events(self) -> Events:
        return [self._renamed(event) for event in super().take_events()]

    def _renamed(
        self, event: protocol.Stored | protocol.Removed
    ) -> protocol.Stored | protocol.Removed:
        if isinstance(event, protocol.Stored):
            parent = self._ids[event.parent]
            event = replace(event, parent=parent)
            for index, name in enumerate(event.blocks):
                tokens = event.tokens[index * self.block : (index + 1) * self.block]
                unsalted = hash((parent, event.scope.lora_id, *event.media, *tokens))
                parent = self._ids.setdefault(name, unsalted)
        return replace(event, blocks=[self._ids[name] for name in event.blocks])


@fault(
    "removed-while-another-copy-stays",
    "EVENT-1",
    "mirror_follows_duplicates[block=16]",
    "vllm#55092",
)
class RemovedWhileAnotherCopyStays(Hooked):
    """When the page of a block's second copy is used again, the block is announced as removed,
    though its first copy is still cached."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._twins: dict[tuple[int, int], tuple[int, int]] = {}
        for group in self.groups:
            divert(group.pool.allocate, partial(self.take_pages, group))

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        own = request.table.up_to(end - end % self.block).copy()
        super().commit(request, end, copy_tail=copy_tail)
        for group, row in zip(self.groups, self.indexed(request, end).tolist(), strict=True):
            for ours, theirs in zip(own[group.index].tolist(), row, strict=False):
                if ours != theirs and NO_PAGE not in (ours, theirs):
                    self._twins[group.index, ours] = theirs, int(group.pool.generations[theirs])

    def take_pages(self, group: Group, count: int) -> Pages:
        pages = PagePool.allocate(group.pool, count)
        if self._twins:
            for page in pages.tolist():
                twin, generation = self._twins.pop((group.index, page), (0, -1))
                if self.event_log and group.pool.generations[twin] == generation:
                    self.event_log.removed(group, np.array([twin]))
        return pages


@fault(
    "events-share-one-parent",
    "EVENT-1",
    "mirror_follows_stores_and_evictions[shape=window-only,policy=per_conversation]",
    "dynamo#671",
)
class EventsShareOneParent(Hooked):
    """Announces a stored run block by block, and names the run's parent as that of every block."""

    def take_events(self) -> Events:
        events: Events = []
        for event in super().take_events():
            if isinstance(event, protocol.Removed):
                events.append(event)
                continue
            for index, block in enumerate(event.blocks):
                tokens = event.tokens[index * self.block : (index + 1) * self.block]
                has_page = None if event.has_page is None else [event.has_page[index]]
                events.append(replace(event, blocks=[block], tokens=tokens, has_page=has_page))
        return events


@fault(
    "orphans-leave-without-an-event",
    "EVENT-1",
    "mirror_follows_stores_and_evictions[shape=window-only,policy=all_reusable]",
    "TensorRT-LLM#16335",
)
class OrphansLeaveWithoutAnEvent(Announcing):
    """A block whose parent has lost its page is taken for one that is not indexed, so no `Removed`
    event is sent when it is evicted."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._announced: dict[int, list[int]] = {}
        if self.event_log:
            for group in self.attention:
                group.pool.on_evict = partial(self._evict, group)

    def _evict(self, group: Group, pages: Pages) -> None:
        gone, announced = {NO_PAGE}, []
        for page, (node, block) in zip(pages.tolist(), self.places(group, pages), strict=True):
            owner = node if block > node.start else node.parent
            assert owner
            if not block or owner.pages[group.index, block - 1 - owner.start] not in gone:
                announced.append(page)
            gone.add(page)
        self._announced = {group.index: announced}
        self.unindex(group, pages)
        self._announced = {}

    def announce_removal(self, group: Group, pages: Pages) -> None:
        if group.index in self._announced:
            pages = pages[np.isin(pages, self._announced[group.index])]
        super().announce_removal(group, pages)


@fault(
    "parent-is-tracked-over-new-blocks-only",
    "EVENT-2",
    "mirror_follows_stores_and_evictions[shape=gemma,policy=per_conversation]",
    "vllm-ascend#12012",
)
class ParentTrackedOverNewBlocksOnly(Hooked):
    """A stored event's parent is followed only through the blocks that are new. A run that comes
    after blocks which were there already is announced with no parent."""

    def take_events(self) -> Events:
        return [
            replace(event, parent=None) if isinstance(event, protocol.Stored) else event
            for event in super().take_events()
        ]


@fault("events-give-tokens-as-text", "CALL-2", "events_are_well_formed[events=65536]")
class EventsGiveTokensAsText(Hooked):
    """An event's tokens are passed on as the backend writes them to its log."""

    def take_events(self) -> Events:
        return [self._as_logged(event) for event in super().take_events()]

    @staticmethod
    def _as_logged(event: Any) -> Any:
        if isinstance(event, protocol.Removed):
            return event
        return replace(event, tokens=[str(token) for token in event.tokens])
