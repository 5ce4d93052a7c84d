"""Snapshots of a reply that drafts spoil or displace."""

import numpy as np

from kvconform.faults.bases import HoardingUntilRelease
from kvconform.faults.registry import fault
from kvconform.faults.variants import SNAPSHOTS_REPLIES, SnapshotsReplies
from kvconform.protocol import Reason, Setup
from kvref.pages import Pages, present
from kvref.request import Request, RequestId


def _rejected_boundary(request: Request, accepted: int, block: int) -> int | None:
    """The last block boundary that the request reaches only with drafts that it does not keep."""
    boundary = request.history // block * block
    return boundary if boundary > len(request.tokens) - request.drafts + accepted else None


@fault(
    "D4",
    "DRAFT-5",
    "drafts_past_the_stop_cost_no_snapshot[shape=mamba-hybrid]",
    "sglang#35694",
    SNAPSHOTS_REPLIES,
)
class SnapshotLandsPastTheStop(SnapshotsReplies):
    """A reply has one snapshot, which moves to each boundary that a step crosses. If the reply
    stops before that, its only snapshot is one that no next turn can reach."""

    def accept(self, request: str, count: int) -> None:
        drafter = self.live[request]
        if _rejected_boundary(drafter, count, self.block):
            of_reply = self.committed_pages(drafter)[:, drafter.prompt_length // self.block :]
            for group in self.states:
                self.unindex(group, present(of_reply[group.index]))
        super().accept(request, count)


@fault(
    "D5",
    "DRAFT-4",
    "state_of_the_last_accepted_token_goes_on[shape=mamba-hybrid,edge=-1,accepted=0]",
    "vllm#57128",
    SNAPSHOTS_REPLIES,
)
class StateOverRejectedDraftsIsHit(SnapshotsReplies, HoardingUntilRelease):
    """The state that rejected drafts left at a block boundary stays, and becomes the snapshot when
    the request's own tokens get there."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._left: dict[tuple[RequestId, int], Pages] = {}

    def accept(self, request: str, count: int) -> None:
        drafter = self.live[request]
        if self.states and (boundary := _rejected_boundary(drafter, count, self.block)):
            (group,) = self.states
            slot = drafter.table.slots(group, boundary - 1, boundary)
            page = np.flatnonzero(group.pool.physical == slot)
            self._left[request, boundary] = page
            self.hoard(drafter, group, page)
        super().accept(request, count)

    def commit(self, request: Request, end: int, *, copy_tail: bool) -> None:
        if (left := self._left.pop((request.id, end), None)) is None:
            super().commit(request, end, copy_tail=copy_tail)
            return
        cell = request.table.up_to(end)[self.states[0].index, -1:]
        own = cell.copy()
        cell[:] = left
        super().commit(request, end, copy_tail=copy_tail)
        cell[:] = own

    def release(self, request: str, reason: Reason) -> None:
        self._left = {key: page for key, page in self._left.items() if key[0] != request}
        super().release(request, reason)
