"""`--impl=tokenspeed`: its C++ scheduler, unpatched, which needs no GPU."""

import os
from collections.abc import Mapping
from importlib.metadata import version

from kvconform.adapters import check_options, require_cpu, untried
from kvconform.adapters.tokenspeed.driver import SchedulerDriver
from kvconform.protocol import Capability, Declaration, Manager, Setup

_CAPABILITIES = {
    Capability.REUSE,
    Capability.PARTIAL_REUSE,
    Capability.ENABLE_BLOCK_REUSE,
    Capability.WINDOW,
    Capability.WINDOW_MIXES,
    Capability.RECURRENT,
    Capability.COMPRESSED,
    Capability.EVENTS,
    Capability.HOST_TIER,
    Capability.RESET,
    Capability.DRAFTS,
    Capability.RUN_AHEAD,
    Capability.REPLICAS,
}


class Implementation:
    def declare(self, options: Mapping[str, str]) -> Declaration:
        check_options("tokenspeed", options, {})
        found = version("tokenspeed-scheduler")
        warnings = untried("tokenspeed-scheduler", found, "0.1.42")
        return Declaration("tokenspeed", found, _CAPABILITIES, warnings=warnings)

    def create(self, setup: Setup) -> Manager:
        require_cpu("tokenspeed", setup)
        os.environ.setdefault("SPDLOG_LEVEL", "error")  # Or it would log each flush and abort.
        return SchedulerDriver(setup)


kvconform_implementation = Implementation()
