"""Quantised caches whose scales stay behind when their keys and values move."""

from collections.abc import Sequence

from kvconform.faults.hooks import Hooked, divert
from kvconform.faults.registry import WITH_TENSORS, fault
from kvconform.protocol import Layer, Setup
from kvref.pages import Copy

SCALES = slice(2, None)


class LeavingBehind(Hooked):
    """Some planes of a page stay as they were when it comes up from a lower tier."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._storage = self.backend.storage
        self._run = divert(self._storage.run, self._run_in_part)

    def planes_left_behind(self, layer: Layer) -> slice:
        raise NotImplementedError

    def _run_in_part(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            group = self.groups[copy.group]
            comes_up = (copy.sources >= group.pool.size) & (copy.targets < group.pool.size)
            targets = copy.targets[comes_up].tolist()
            parts = [
                self._storage.kv(layer)[:, self.planes_left_behind(self.setup.layers[layer])]
                for layer in group.layers
            ]
            before = [part[targets] for part in parts]
            self._run([copy])
            for part, old in zip(parts, before, strict=True):
                part[targets] = old


@fault(
    "tiers-leave-the-scales-behind",
    "KV-1",
    "pages_move_whole_in_every_form[form=scales,host=64,disk=0]",
    "sglang#29913",
    WITH_TENSORS,
)
class TiersLeaveTheScalesBehind(LeavingBehind):
    """A page that comes up from a lower tier has its keys and values, and not their scales."""

    def planes_left_behind(self, layer: Layer) -> slice:
        return SCALES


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
        before = pages[:, SCALES].clone()
        self._copy_slots(layer, sources, targets)
        pages[:, SCALES] = before
