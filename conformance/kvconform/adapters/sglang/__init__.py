"""`--impl=sglang`: SGLang's `UnifiedRadixCache` and `ScheduleBatch`, unpatched, on the CPU.

By default the tree's core is the one in Rust. `--impl-option core=python` takes the other.
With `chunks=any` a Mamba model's chunks may end inside a page, as under `--enable-mixed-chunk`.
"""

import os
from collections.abc import Mapping

from kvconform.adapters import check_options, untried
from kvconform.adapters.sglang.torchvision import stand_in_if_missing

os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# At the default of 128 tokens, few cases would decode long enough for a window page to be freed.
os.environ.setdefault("SGLANG_SWA_EVICTION_INTERVAL", "1")

import sglang

stand_in_if_missing()

from kvconform.adapters.sglang.driver import Driver  # noqa: E402
from kvconform.adapters.sglang.timed import TimedCache  # noqa: E402
from kvconform.protocol import Capability, Declaration, DeviceError, Manager, Setup  # noqa: E402

_TRIED_VERSION = "0.5.23"
_OPTIONS = {"core": ("rust", "python"), "chunks": ("pages", "any")}
# There is no `probe`, because every lookup renews what it finds in the order of eviction.
_CAPABILITIES = {
    Capability.REUSE,
    Capability.ENABLE_BLOCK_REUSE,
    Capability.LORA,
    Capability.SALT,
    Capability.MEDIA,
    Capability.WINDOW,
    Capability.RECURRENT,
    Capability.RESET,
}


class Implementation:
    def declare(self, options: Mapping[str, str]) -> Declaration:
        check_options("sglang", options, _OPTIONS)
        version = sglang.__version__
        warnings = untried("SGLang", version, _TRIED_VERSION)
        return Declaration("sglang", version, _CAPABILITIES, warnings=warnings)

    def create(self, setup: Setup) -> Manager:
        if setup.device not in (None, "cpu"):
            raise DeviceError("the sglang adapter uses no KV tensors, and runs on the CPU alone")
        return Driver(setup, setup.options.get("core", "rust"))

    def create_timed(self, setup: Setup) -> TimedCache:
        return TimedCache(setup, setup.options.get("core", "rust"))


kvconform_implementation = Implementation()
