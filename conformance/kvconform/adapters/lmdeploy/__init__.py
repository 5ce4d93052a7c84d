"""`--impl=lmdeploy`: the paging scheduler of LMDeploy's PyTorch engine, on the CPU.

`--impl-option stats=hits` checks LMDeploy's count of hits too. It is off by default, because that
count is wrong after a preemption, and would end cases before they reach worse bugs.
"""

from collections.abc import Mapping

import lmdeploy

from kvconform.adapters import check_options, require_cpu, untried
from kvconform.adapters.lmdeploy.driver import Driver
from kvconform.protocol import Capability, Declaration, Manager, Setup

# There is no `replicas`: one scheduler serves all ranks, and it evicts by the clock.
_CAPABILITIES = {
    Capability.REUSE,
    Capability.PARTIAL_REUSE,
    Capability.ENABLE_BLOCK_REUSE,
    Capability.CACHED_PAGES,
    Capability.LORA,
    Capability.MEDIA,
    Capability.WINDOW,
    Capability.RECURRENT,
    Capability.DRAFTS,
    Capability.RUN_AHEAD,
    Capability.WEIGHT_UPDATES,
}
# `PytorchEngineConfig` takes only multiples of 16. The protocol needs a list.
_BLOCK_SIZES = (16, 32, 64, 128)


class Implementation:
    def declare(self, options: Mapping[str, str]) -> Declaration:
        check_options("lmdeploy", options, {"stats": ("hits",)})
        capabilities = _CAPABILITIES | ({Capability.STATS} if "stats" in options else set())
        version = lmdeploy.__version__
        warnings = untried("LMDeploy", version, "0.18.0")
        return Declaration("lmdeploy", version, capabilities, _BLOCK_SIZES, warnings=warnings)

    def create(self, setup: Setup) -> Manager:
        require_cpu("lmdeploy", setup)
        return Driver(setup)


kvconform_implementation = Implementation()
