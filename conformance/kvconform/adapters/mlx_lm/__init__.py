"""`--impl=mlx-lm`: its server's use of the prompt cache, and the caches of its batches."""

from collections.abc import Mapping

import mlx_lm

from kvconform.adapters import check_options, untried
from kvconform.adapters.mlx_lm.manager import PromptCacheDriver
from kvconform.protocol import Capability, Declaration, DeviceError, Manager, Setup

_CAPABILITIES = {
    Capability.REUSE,
    Capability.PARTIAL_REUSE,
    Capability.LORA,
    Capability.MEDIA,
    Capability.WINDOW,
    Capability.WINDOW_MIXES,
    Capability.RECURRENT,
    Capability.TENSORS,
    Capability.RESET,
    Capability.DRAFTS,
    Capability.REPLICAS,
}
_STAND_IN_WARNING = (
    "The adapter stands in for `BatchGenerator` and `stream_generate`. It moves the rows of "
    "batches, takes rejected drafts back, and says which tokens have been yielded."
)


class Implementation:
    def declare(self, options: Mapping[str, str]) -> Declaration:
        check_options("mlx-lm", options, {})
        version = mlx_lm.__version__
        warnings = [*untried("mlx-lm", version, "0.32.2"), _STAND_IN_WARNING]
        return Declaration("mlx-lm", version, _CAPABILITIES, warnings=warnings)

    def create(self, setup: Setup) -> Manager:
        if setup.device is not None:
            raise DeviceError("the mlx-lm adapter runs on MLX's default device alone")
        return PromptCacheDriver(setup)


kvconform_implementation = Implementation()
