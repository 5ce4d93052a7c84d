"""Managers that treat a draft model's layers as the target model's, or forget them."""

from dataclasses import replace

from kvconform.faults.hooks import Hooked
from kvconform.faults.quantised import SCALES, LeavingBehind
from kvconform.faults.registry import WITH_TENSORS, fault
from kvconform.protocol import Layer, Setup
from kvref.request import Request


@fault(
    "draft-layers-are-keyed-as-the-targets",
    "DRAFT-6",
    "prompts_part_just_after_the_shared_tokens[shape=eagle,block=1,edge=-1]",
)
class DraftLayersAreKeyedAsTheTargets(Hooked):
    """A block is reused if its own tokens match, whatever the next one is."""

    def __init__(self, setup: Setup) -> None:
        self._has_draft_model = any(layer.is_draft for layer in setup.layers)
        layers = [replace(layer, is_draft=False) for layer in setup.layers]
        super().__init__(replace(setup, layers=layers))


@fault(
    "dropped-block-is-cached-all-the-same",
    "DRAFT-6",
    "two_prompts_go_on_from_one_block[shape=eagle,together=on]",
)
class DroppedBlockIsCachedAllTheSame(DraftLayersAreKeyedAsTheTargets):
    """The last block of a match is computed again. Later blocks then hang under the old copy."""

    def look_up(self, request: Request) -> int:
        branch = super().look_up(request)
        if self._has_draft_model:
            length = max(0, request.history // self.block - 1) * self.block
            self.start_from(request, length, self.indexed(request, length))
        return branch


@fault(
    "draft-scales-stay-behind",
    "DRAFT-7",
    "draft_layers_move_with_the_target[shape=eagle,host=24,scales=on]",
    "FastDeploy#5390",
    WITH_TENSORS,
)
class DraftScalesStayBehind(LeavingBehind):
    """A page that comes up from a lower tier has no scales in the draft model's layers."""

    def planes_left_behind(self, layer: Layer) -> slice:
        return SCALES if layer.is_draft else slice(0)


@fault(
    "draft-layers-stay-behind",
    "DRAFT-7",
    "draft_layers_move_with_the_target[shape=eagle,host=24,scales=on]",
    base=WITH_TENSORS,
)
class DraftLayersStayBehind(LeavingBehind):
    """Only the target model's layers come up from a lower tier."""

    def planes_left_behind(self, layer: Layer) -> slice:
        return slice(None) if layer.is_draft else slice(0)
