"""Managers that go wrong with forks, trees of drafts and new weights."""

import numpy as np

from kvconform import protocol
from kvconform.faults.bases import has_run
from kvconform.faults.hooks import Hooked, divert
from kvconform.faults.part_hooks import Linked
from kvconform.faults.registry import WITH_TENSORS, fault
from kvconform.faults.tiers import ResetClearsOnlyTheDevice
from kvref.pages import present


@fault("fork-writes-into-the-shared-block", "KV-2", "serving_walks[about=fork]")
class ForkWritesIntoTheSharedBlock(Hooked):
    """A fork shares every page, the last and partly filled one too, and never copies it."""

    def fork(self, request: str, child: str) -> bool:
        super().fork(request, child)
        self.live[child].borrowed = None
        return True


@fault(
    "parent-overwrites-the-shared-state",
    "FORK-1",
    "forks_go_their_own_ways[shape=mamba-hybrid,edge=-1,policy=all_reusable]",
)
class ParentOverwritesTheSharedState(Hooked):
    """Only the child copies, when it first runs. By then the parent may have moved the state on."""

    def fork(self, request: str, child: str) -> bool:
        borrowed = self.live[request].borrowed
        super().fork(request, child)
        self.live[request].borrowed = borrowed
        return True


@fault(
    "fork-of-a-fork-owns-the-block", "FORK-1", "beams_are_reordered_and_pruned[shape=llama,block=4]"
)
class ForkOfAForkOwnsTheBlock(Hooked):
    """A parent counts as the owner of its last block, even if it has only borrowed that itself."""

    def fork(self, request: str, child: str) -> bool:
        super().fork(request, child)
        if not self.states:
            self.live[request].borrowed = None
        return True


@fault("fork-copies-every-block", "FORK-2", "forks_share_their_whole_blocks[edge=-1]")
class ForkCopiesEveryBlock(Hooked):
    """A fork gets copies of all its pages, as long as there is room."""

    def fork(self, request: str, child: str) -> bool:
        super().fork(request, child)
        for group, row in self.live[child].table.rows():
            if len(shared := present(row)) <= group.pool.available:
                row[np.isin(row, shared)] = group.pool.duplicate(shared)
                group.pool.unlock(shared)
        return True


@fault("path-stays-where-it-is", "DRAFT-3", "accepted_path_moves_up[shape=llama,edge=0,draft=5]")
class PathStaysWhereItIs(Hooked):
    """The accepted tokens are noted, and their KV is left in the slots of the tree."""

    def accept_path(self, request: str, path: list[int]) -> list[protocol.Copy]:
        super().accept_path(request, path)
        return []


@fault(
    "path-moves-last-draft-first", "DRAFT-3", "accepted_path_moves_up[shape=llama,edge=0,draft=5]"
)
class PathMovesLastDraftFirst(Hooked):
    """The moves overlap, and a later draft lands on an earlier one that has yet to move."""

    def accept_path(self, request: str, path: list[int]) -> list[protocol.Copy]:
        return super().accept_path(request, path)[::-1]


@fault("C4", "DRAFT-3", "accepted_path_moves_up[shape=llama,edge=0,draft=6]", "sglang#7725")
class BranchLacksThePartialBlock(Hooked):
    """A branch other than the first gets a page of its own for the partly filled block in which
    the drafts begin. The tokens that were there already are not copied into it."""

    def accept_path(self, request: str, path: list[int]) -> list[protocol.Copy]:
        live, group = self.live[request], self.groups[-1]
        block, offset = divmod(len(live.tokens) - live.drafts, self.block)
        if path[0] and offset and group.pool.available:
            live.table.drop(group, range(block, block + 1))
            fresh = group.pool.allocate(min(2, group.pool.available))
            live.table.pages[group.index, block] = fresh[-1]
            group.pool.unlock(fresh[:-1])
        return super().accept_path(request, path)


@fault(
    "state-of-the-last-draft-goes-on",
    "DRAFT-4",
    "state_of_the_last_accepted_token_goes_on[shape=mamba-hybrid,edge=-1,accepted=0]",
)
class StateOfTheLastDraftGoesOn(Hooked):
    """Attention is rewound to the accepted tokens, and the recurrent state is not."""

    def accept(self, request: str, count: int) -> None:
        table, last = self.live[request].table, self.live[request].history - 1
        keep = table.keep_state
        divert(keep, lambda _, length: keep(last, length))
        super().accept(request, count)
        divert(keep, keep)


@fault("K2", "WEIGHT-1", "old_weights_leave_nothing_to_hit[lora_id=1]", "vllm#30931")
class KeyHasOnlyTheAdaptersName(Hooked):
    """An adapter's id is bound to other weights, and its blocks stay under the same key."""

    def update_weights(self, model: str, lora_id: int | None) -> bool:
        return (lora_id is not None and not self.live) or super().update_weights(model, lora_id)


@fault(
    "new-weights-leave-the-lower-tiers",
    "WEIGHT-1",
    "old_weights_leave_nothing_to_hit[shape=llama,host=64]",
)
class NewWeightsLeaveTheLowerTiers(ResetClearsOnlyTheDevice):
    """An update empties the device alone."""


@fault(
    "store-keeps-the-old-name",
    "WEIGHT-1",
    "old_weights_leave_nothing_to_hit[lora_id=None,store=on]",
    base=WITH_TENSORS,
)
class StoreKeepsTheOldName(Hooked):
    """The cache is emptied, and the store goes on under the name of the old weights."""

    def __init__(self, setup: protocol.Setup) -> None:
        super().__init__(setup)
        if self.link and setup.store:
            divert(self.link.rename_model, lambda model: None)


@fault(
    "waiting-request-keeps-its-hit",
    "WEIGHT-1",
    "live_request_begins_again_with_new_weights[shape=llama,moment=waiting,then=runs]",
)
class WaitingRequestKeepsItsHit(Hooked):
    """Only requests that have run begin again. One that waits keeps the hit that it holds."""

    def update_weights(self, model: str, lora_id: int | None) -> bool:
        waiting = {name: r for name, r in self.live.items() if not has_run(r)}
        for name in waiting:
            del self.live[name]
        super().update_weights(model, lora_id)
        self.live.update(waiting)
        return True


@fault(
    "cached-pages-count-as-busy",
    "WEIGHT-2",
    "old_weights_leave_nothing_to_hit[shape=llama,host=64]",
)
class CachedPagesCountAsBusy(Hooked):
    """An update is refused unless every page is free."""

    def update_weights(self, model: str, lora_id: int | None) -> bool:
        is_busy = any(usage.in_use or usage.cached for usage in self.usage())
        return not is_busy and super().update_weights(model, lora_id)


@fault(
    "load-outlives-the-weights",
    "WEIGHT-1",
    "weights_change_under_a_transfer[shape=llama,transfer=load]",
)
class LoadOutlivesTheWeights(Linked):
    """A request whose load was under way at an update goes on with what it brings."""

    def update_weights(self, model: str, lora_id: int | None) -> bool:
        super().update_weights(model, lora_id)
        self.trust_loads_under_way()
        return True


@fault("turn-outlives-the-weights", "WEIGHT-1", "weights_change_during_a_turn[shape=gemma]")
class TurnOutlivesTheWeights(Hooked):
    """The active turn of a conversation is kept elsewhere, and an update passes it over."""

    def update_weights(self, model: str, lora_id: int | None) -> bool:
        turns = {name: r for name, r in self.live.items() if r.conversation}
        for name in turns:
            del self.live[name]
        super().update_weights(model, lora_id)
        self.live.update(turns)
        return True
