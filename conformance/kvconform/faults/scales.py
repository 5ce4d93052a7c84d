"""Quantised caches whose scales stay behind when their keys and values move."""

from collections.abc import Sequence

from kvconform.faults.hooks import Hooked, divert
from kvconform.faults.registry import WITH_TENSORS, fault
from kvconform.protocol import Setup
from kvref.pages import Copy

_SCALES = slice(2, None)


@fault(
    "tiers-leave-the-scales-behind",
    "KV-1",
    "pages_move_whole_in_every_form[form=scales,host=64,disk=0]",
    "sglang#29913",
    WITH_TENSORS,
)
class TiersLeaveTheScalesBehind(Hooked):
    """A page that comes up from a lower tier has its keys and values, and not their scales."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._storage = self.backend.storage
        self._run = divert(self._storage.run, self._run_without_scales)

    def _run_without_scales(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            group = self.groups[copy.group]
            comes_up = (copy.sources >= group.pool.size) & (copy.targets < group.pool.size)
            targets = copy.targets[comes_up].tolist()
            layers = [self._storage.kv(layer) for layer in group.layers]
            before = [pages[targets, _SCALES] for pages in layers]
            self._run([copy])
            for pages, scales in zip(layers, before, strict=True):
                pages[targets, _SCALES] = scales


@fault(
    "accepted-path-leaves-the-scales-behind",
    "KV-2",
    "live_request_moves_whole_in_every_form[form=scales,way=tree]",
    base=WITH_TENSORS,
)
class AcceptedPathLeavesTheScalesBehind(Hooked):
    """The accepted drafts of a tree move to their positions without their scales."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._storage = self.backend.storage
        self._copy_slots = divert(self._storage.copy_slots, self._copy_without_scales)

    def _copy_without_scales(
        self, layer: int, sources: Sequence[int], targets: Sequence[int]
    ) -> None:
        pages = self._storage.kv(layer)
        before = pages[:, _SCALES].clone()
        self._copy_slots(layer, sources, targets)
        pages[:, _SCALES] = before
