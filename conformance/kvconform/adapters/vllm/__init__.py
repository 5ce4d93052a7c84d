"""`--impl=vllm`: vLLM's own cache manager and scheduler, unpatched, on the CPU.

By default it runs the real `Scheduler`. With `--impl-option driver=manager` it calls
`KVCacheManager` itself, which lets the suite choose every batch. `retention=prompt_end` sets
`prefix_cache_retention_interval` to 0, as vLLM's engine does by default, and `retention=N` to N.
"""

import os
from collections.abc import Mapping

os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import vllm

from kvconform.adapters import check_options, untried
from kvconform.adapters.vllm.manager import ManagerDriver
from kvconform.adapters.vllm.scheduler import SchedulerDriver
from kvconform.adapters.vllm.timed import TimedCache
from kvconform.protocol import Capability, Declaration, DeviceError, Manager, Setup

_OPTIONS = {"driver": ("scheduler", "manager"), "retention": ("every_block", "prompt_end", "N")}
_COMMON = {
    Capability.REUSE,
    Capability.ENABLE_BLOCK_REUSE,
    Capability.LORA,
    Capability.SALT,
    Capability.MEDIA,
    Capability.PROBE,
    Capability.WINDOW,
    Capability.WINDOW_MIXES,
    Capability.RESET,
    Capability.RUN_AHEAD,
}
# It is the scheduler that calls connectors, and that ends chunks where Mamba states are cached.
_SCHEDULER_ONLY = {Capability.CONNECTOR, Capability.CONNECTOR_MIXES, Capability.RECURRENT}


class Implementation:
    def declare(self, options: Mapping[str, str]) -> Declaration:
        check_options("vllm", options, _OPTIONS)
        extra = set() if options.get("driver") == "manager" else _SCHEDULER_ONLY
        return Declaration(
            "vllm",
            vllm.__version__,
            _COMMON | extra,
            warnings=untried("vLLM", vllm.__version__, "0.33.0"),
        )

    def create(self, setup: Setup) -> Manager:
        if setup.device not in (None, "cpu"):
            raise DeviceError("the vllm adapter holds no tensors, and runs on the CPU alone")
        is_manager = setup.options.get("driver") == "manager"
        return ManagerDriver(setup) if is_manager else SchedulerDriver(setup)

    def create_timed(self, setup: Setup) -> TimedCache:
        return TimedCache(setup)


kvconform_implementation = Implementation()
