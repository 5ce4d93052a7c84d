"""`--impl=sglang`: SGLang's `Scheduler` and `UnifiedRadixCache`, on the CPU.

backends/sglang/README.md has its options.
"""

# ruff: noqa: E402
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from kvconform.adapters import check_options, require_cpu, untried
from kvconform.adapters.connectors import ConnectorOptions
from kvconform.adapters.stand_ins import stand_in_for_torchvision

os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# At the default of 128 tokens, few cases would decode long enough for a window page to be freed.
os.environ.setdefault("SGLANG_SWA_EVICTION_INTERVAL", "1")

stand_in_for_torchvision()

import sglang

from kvconform.adapters.sglang import release
from kvconform.adapters.sglang.batches import BatchDriver
from kvconform.protocol import Capability, Declaration, Manager, Setup

if TYPE_CHECKING:
    from kvconform.adapters.sglang.timed import TimedCache

_TRIED = ("0.5.13.post1", "0.5.19", "0.5.23", "1.0.1")
_DRIVER_WARNINGS = {
    "scheduler": "The adapter sets each step's budget of tokens, keeps idle requests out of decode "
    "batches, clears `batch_is_full`, and ends requests through `RequestRetirer` between steps.",
    "batches": "The adapter makes the scheduler's calls, with a batch for each request. It decides "
    "whether a chunk fits, and restates `flush_cache`.",
}
_OPTIONS = {
    "driver": release.DRIVERS,
    "core": release.CORES,
    "chunks": ("pages", "any"),
    "connector": ("HiCache",),
}
# There is no `probe`, because every lookup renews what it finds in the order of eviction.
_CAPABILITIES = {
    Capability.REUSE,
    Capability.ENABLE_BLOCK_REUSE,
    Capability.CACHED_PAGES,
    Capability.LORA,
    Capability.SALT,
    Capability.MEDIA,
    Capability.WINDOW,
    Capability.RECURRENT,
    Capability.RESET,
    Capability.WEIGHT_UPDATES,
    Capability.REPLICAS,
}
_WITH_HICACHE = {
    *(Capability.REUSE, Capability.LORA, Capability.SALT, Capability.MEDIA),
    *(Capability.TENSORS, Capability.STORE, Capability.DTYPE),
}


def _driver(options: Mapping[str, str]) -> str:
    """Name the driver. `chunks` implies `batches`, as SGLang's scheduler cuts its own chunks."""
    if "chunks" not in options:
        return options.get("driver", release.DRIVERS[0])
    if options.get("driver") == "scheduler":
        raise ValueError("the option `chunks` needs driver=batches, not driver=scheduler")
    return "batches"


def _driver_class(options: Mapping[str, str]) -> Callable[[Setup, str], Manager]:
    """Import only the driver that is used, as older releases lack what some drivers need."""
    match _driver(options), "connector" in options:
        case "scheduler", False:
            from kvconform.adapters.sglang.scheduler import SchedulerDriver

            return SchedulerDriver
        case "scheduler", True:
            from kvconform.adapters.sglang import hicache_scheduler

            return hicache_scheduler.Host
        case "batches", True:
            from kvconform.adapters.sglang import hicache_batches

            return hicache_batches.Host
    return BatchDriver


class Implementation:
    def declare(self, options: Mapping[str, str]) -> Declaration:
        version = sglang.__version__
        warnings = untried("SGLang", version, *_TRIED)
        if "connector" not in options:
            check_options("sglang", options, _OPTIONS)
            warnings.append(_DRIVER_WARNINGS[_driver(options)])
            capabilities = set(_CAPABILITIES)
            if _driver(options) == "scheduler":
                capabilities.add(Capability.DRAFT_CACHE)
            return Declaration("sglang", version, capabilities, warnings=warnings)

        if not release.RUNS_HICACHE:
            raise ValueError(f"HiCache needs SGLang 0.5.23 or later, not {version}")
        from kvconform.adapters.sglang.hicache import CPU_WARNING

        connector, others = ConnectorOptions.take(options)
        others["connector"] = connector.connector
        check_options("sglang with a connector", others, _OPTIONS, connector.names())
        warnings += [_DRIVER_WARNINGS[_driver(options)], CPU_WARNING]
        return connector.declare(Declaration("sglang", version, _WITH_HICACHE, warnings=warnings))

    def create(self, setup: Setup) -> Manager:
        require_cpu("sglang", setup)
        core = setup.options.get("core", release.DEFAULT_CORE)
        return _driver_class(setup.options)(setup, core)

    def create_timed(self, setup: Setup) -> "TimedCache":
        if not release.CAN_BE_TIMED:
            raise ValueError(f"SGLang {sglang.__version__} is too old to be timed. Install 0.5.23.")
        from kvconform.adapters.sglang.timed import TimedCache

        return TimedCache(setup, setup.options.get("core", release.DEFAULT_CORE))


kvconform_implementation = Implementation()
