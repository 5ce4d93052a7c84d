"""`--impl=vllm`: vLLM's own cache manager and scheduler, unpatched, on the CPU.

`--impl-option driver=manager` calls `KVCacheManager` as the scheduler would, and
`driver=scheduler` runs the real `Scheduler`. By default the scheduler runs only where it has a
part to play.
"""

import os
from collections.abc import Mapping

os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import vllm

from kvconform.adapters.vllm.manager import ManagerDriver
from kvconform.adapters.vllm.scheduler import SchedulerDriver
from kvconform.protocol import Capability, Declaration, Manager, Setup

_OPTIONS = {"driver": ("auto", "manager", "scheduler")}
_COMMON = {
    Capability.REUSE,
    Capability.ENABLE_BLOCK_REUSE,
    Capability.LORA,
    Capability.SALT,
    Capability.PROBE,
    Capability.WINDOW,
}
# The scheduler takes media only with a real multimodal model, to budget for its encoder.
_MANAGER_ONLY = {Capability.MEDIA}
# It is the scheduler that ends chunks where Mamba states can be cached.
_SCHEDULER_ONLY = {Capability.CONNECTOR, Capability.RECURRENT}


class Implementation:
    def declare(self, options: Mapping[str, str]) -> Declaration:
        for key, value in options.items():
            if value not in _OPTIONS.get(key, ()):
                known = "; ".join(f"{name}={'|'.join(values)}" for name, values in _OPTIONS.items())
                raise ValueError(f"vllm has no option {key}={value}. It takes: {known}")
        extra = {"manager": _MANAGER_ONLY, "scheduler": _SCHEDULER_ONLY}
        chosen = extra.get(options.get("driver", "auto"), _MANAGER_ONLY | _SCHEDULER_ONLY)
        return Declaration("vllm", vllm.__version__, _COMMON | chosen)

    def create(self, setup: Setup) -> Manager:
        if setup.device not in (None, "cpu"):
            raise ValueError("the vllm adapter holds no tensors, and runs on the CPU alone")
        has_state = any(layer.kind == "recurrent" for layer in setup.layers)
        if setup.options.get("driver") == "scheduler" or setup.connector or has_state:
            return SchedulerDriver(setup)
        return ManagerDriver(setup)


kvconform_implementation = Implementation()
