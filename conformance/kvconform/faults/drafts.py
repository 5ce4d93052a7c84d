"""Managers that go wrong with draft tokens."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kvconform import protocol
from kvconform.faults.bases import lose_a_page, window_sizes
from kvconform.faults.connector import Relay, Relaying
from kvconform.faults.hooks import Hooked, divert
from kvconform.faults.registry import fault
from kvconform.protocol import Reason, Setup
from kvref.group import blocks_for
from kvref.request import Request


@fault(
    "window-slides-over-drafts",
    "DRAFT-1",
    "rejected_drafts_are_rewound_across_every_edge[shape=short-window,max_drafts=1,policy=all_reusable]",
)
class WindowSlidesOverDrafts(Hooked):
    """Window pages are freed as if every draft had been accepted."""

    def advance(self, request: Request, history: int) -> None:
        super().advance(request, history)
        if request.drafts:
            for group in self.windows:
                request.table.drop(group, group.stale(history))


@fault(
    "rewind-keeps-its-pages",
    "DRAFT-1",
    "rejected_drafts_are_rewound_across_every_edge[shape=llama,max_drafts=5,connector=on]",
)
class RewindKeepsItsPages(Hooked):
    """The pages of rejected drafts stay with the request."""

    def accept(self, request: str, count: int) -> None:
        table = self.live[request].table
        truncate = divert(table.truncate, lambda length: None)
        super().accept(request, count)
        divert(truncate, truncate)


@fault(
    "drafts-are-committed",
    "DRAFT-2",
    "only_accepted_drafts_become_reusable[shape=llama,accepted=0,partial=on]",
)
class DraftsAreCommitted(Hooked):
    """A block is indexed once it is computed, even if it ends with drafts."""

    def commit_end(self, request: Request, *, closing: bool) -> int:
        if request.drafts and not self.policy.min_snapshot:
            return request.history - request.history % self.block
        return super().commit_end(request, closing=closing)

    def accept(self, request: str, count: int) -> None:
        state = self.live[request]
        state.committed = min(state.committed, state.settled // self.block * self.block)
        super().accept(request, count)


@fault(
    "pending-drafts-are-committed-at-release",
    "DRAFT-2",
    "request_ends_with_drafts_pending[shape=llama,computed=2,reason=aborted]",
)
class PendingDraftsAreCommittedAtRelease(Hooked):
    """A request that ends commits all that it has computed, its unverified drafts too."""

    def commit_end(self, request: Request, *, closing: bool) -> int:
        end = super().commit_end(request, closing=closing)
        return request.history if closing and end else end


@fault("drafts-count-twice", "PAGE-2", "drafts_reach_the_end_of_the_pool[block=4]")
class DraftsCountTwice(Hooked):
    """The check for room adds the drafts to a length that includes them."""

    def grant(self, request: Request, count: int) -> range | None:
        pages = blocks_for(len(request.tokens) + request.drafts, self.block)
        missing = pages - blocks_for(request.reserved, self.block)
        if request.drafts and missing > self.groups[0].pool.available:
            return None
        return super().grant(request, count)


@fault(
    "B3",
    "PAGE-1",
    "drafts_reach_the_longest_length[shape=llama,max_seq_len=17]",
    "TensorRT-LLM#12306",
)
class TableLeavesOutTheDrafts(Hooked):
    """A table has room for the longest request's own tokens, and not for drafts after them."""

    def slots(self, request: str, group: int, start: int, stop: int) -> NDArray[np.int64]:
        own = self.setup.llm_args["max_seq_len"] - self.setup.max_drafts
        room = blocks_for(own, self.block) * self.block
        return super().slots(request, group, start, stop)[: max(0, room - start)]


@fault(
    "D1",
    "CONN-3",
    "rejected_drafts_are_rewound_across_every_edge[shape=llama,max_drafts=5,connector=on]",
    "TensorRT-LLM#16448, TensorRT-LLM#16455",
)
class ConnectorListNeverShrinks(Relaying):
    """A rewind frees a block, and the connector hears only of blocks beyond the longest table."""

    class relay(Relay):
        def __init__(self, connector: protocol.Connector) -> None:
            super().__init__(connector)
            self._told: dict[tuple[str, int], int] = {}

        def update_state_after_alloc(self, request: str, tables: protocol.Tables) -> None:
            self._told.update({(request, group): 0 for group in range(len(tables))})
            self.connector.update_state_after_alloc(request, tables)

        def build_connector_meta(self, updates: Sequence[protocol.TableUpdate]) -> None:
            self.connector.build_connector_meta([self._beyond(update) for update in updates])

        def _beyond(self, update: protocol.TableUpdate) -> protocol.TableUpdate:
            key = update.request, update.group
            first = max(self._told[key], update.first_block)
            pages = update.pages[first - update.first_block :]
            self._told[key] = first + len(pages)
            return replace(update, first_block=first, pages=pages)

    def is_relayed(self, setup: Setup) -> bool:
        return setup.max_drafts > 0


@fault(
    "D2",
    "CONN-7",
    "save_keeps_the_pages_of_an_ended_request[max_drafts=1,edge=0,reason=finished]",
    "vllm#43996, vllm#44151",
)
class LookaheadBlockIsSaved(Relaying):
    """A save is sent the empty block that drafts would go into, and is aligned on its tail."""

    class relay(Relay):
        lookahead: int | None = None

        def request_finished(self, request: str, tables: protocol.Tables) -> bool:
            if self.lookahead is not None:
                tables = [[*tables[0][1:], self.lookahead], *tables[1:]]
            return self.connector.request_finished(request, tables)

    def release(self, request: str, reason: Reason) -> None:
        if isinstance(relay := self.setup.connector, self.relay):
            length, pool = self.live[request].history, self.groups[0].pool
            spills = length > 0 and -length % self.block < self.setup.max_drafts
            has_page = spills and pool.device.free
            relay.lookahead = int(pool.physical[pool.device.free[-1]]) if has_page else None
        super().release(request, reason)


@fault(
    "unscheduled-drafts-shorten-the-commit",
    "DRAFT-2",
    "request_ends_with_drafts_pending[shape=short-window,computed=2,reason=finished]",
    "vllm#18668",
)
class UnscheduledDraftsShortenTheCommit(Hooked):
    """All proposed drafts are taken off the tokens to commit, also those that got no slot. Tokens
    that are certain then fail to become reusable."""

    def commit_end(self, request: Request, *, closing: bool) -> int:
        end = super().commit_end(request, closing=closing)
        if request.drafts and request.history >= len(request.tokens) - request.drafts:
            cautious = request.history - request.drafts
            return min(end, cautious if closing else cautious - cautious % self.block)
        return end


@fault(
    "draft-pages-past-the-end-leak",
    "PAGE-3",
    "rejected_drafts_are_rewound_across_every_edge[shape=short-window,max_drafts=5,connector=on]",
    "sglang-jax#1147",
)
class DraftPagesPastTheEndLeak(Hooked):
    """Release does not know how far drafts made a request grow, so the pages that they took beyond
    its last kept token never come back."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._reach: dict[Request, int] = {}

    def grant(self, request: Request, count: int) -> range | None:
        span = super().grant(request, count)
        if span and request.drafts:
            self._reach[request] = max(self._reach.get(request, 0), span.stop)
        return span

    def release(self, request: str, reason: Reason) -> None:
        live = self.live[request]
        reach, kept = self._reach.pop(live, 0), len(live.tokens) - live.drafts
        super().release(request, reason)
        for _ in range(blocks_for(reach, self.block) - blocks_for(kept, self.block)):
            for group in self.groups:
                lose_a_page(group)


@fault(
    "full-window-keeps-rejected-drafts",
    "DRAFT-1",
    "rejected_drafts_are_rewound_across_every_edge[shape=short-window,max_drafts=3,policy=per_request]",
    "mlx-swift-lm#424",
)
class KeepsDraftsOnceWindowIsFull(Hooked):
    """Once a request has filled a window, a rewind does nothing in any layer: rejected drafts stay
    in the sequence, and the next token follows them."""

    def accept(self, request: str, count: int) -> None:
        drafter = self.live[request]
        if any(drafter.history >= window for window in window_sizes(self.setup)):
            count = max(count, drafter.history - len(drafter.tokens) + drafter.drafts)
        super().accept(request, count)


@fault(
    "D3",
    "DRAFT-1",
    "step_has_room_for_only_some_drafts[shape=llama,computed=3]",
    "transformers#47433",
)
class RewindWrapsRound(Hooked):
    """All rejected drafts are cut from those that have KV. Where that is more than there are, the
    negative length counts from the end, and some stay."""

    def accept(self, request: str, count: int) -> None:
        drafter = self.live[request]
        computed = range(len(drafter.tokens) - drafter.drafts, drafter.history)
        length = len(computed) - (drafter.drafts - count)
        super().accept(request, len(computed[:length]) if length < 0 else count)
